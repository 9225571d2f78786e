"""Every masked-LM and pretraining class in transformers, tiny and random.

`python tests/fast/zoo.py` prints the table in docs/fast_model.md.
"""

import inspect
import warnings
from collections import defaultdict

import torch
import transformers
from transformers import CONFIG_MAPPING, PretrainedConfig
from transformers.models.auto import modeling_auto
from twins import savings_of

from mlm_collator import MLMCollator, fast_model

VOCAB = 120
SMALL = {
    ("hidden_size", "d_model", "n_embd", "emb_dim", "dim", "embedding_size", "embed_dim"): 32,
    ("true_hidden_size", "intra_bottleneck_size", "d_latents", "pooler_hidden_size"): 32,
    ("input_embedding_size", "output_embedding_size", "entity_emb_size"): 32,
    ("intermediate_size", "d_ff", "d_inner", "hidden_dim", "dff", "feed_forward_size"): 48,
    ("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size", "attention_hidden_size"): 32,
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_self_attends_per_block"): 2,
    ("encoder_layers", "decoder_layers", "num_decoder_layers", "l_layers", "x_layers"): 1,
    ("num_attention_heads", "n_head", "n_heads", "num_heads", "num_key_value_heads"): 2,
    ("encoder_attention_heads", "decoder_attention_heads", "num_experts", "num_local_experts"): 2,
    ("head_dim", "d_head", "d_kv", "attention_head_size", "num_latents"): 16,
    ("vocab_size", "entity_vocab_size", "pronunciation_vocab_size", "shape_vocab_size"): VOCAB,
    ("pad_token_id", "pad_index", "decoder_start_token_id"): 0,
    ("mask_token_id", "mask_index"): 1,
    ("bos_token_id", "cls_token_id", "bos_index"): 2,
    ("eos_token_id", "sep_token_id", "eos_index"): 3,
}
PARTICULAR = {
    "big_bird": {"block_size": 2, "num_random_blocks": 1},
    "esm": {"position_embedding_type": "rotary", "token_dropout": True},
    "funnel": {"block_sizes": [1, 1]},
    "longformer": {"attention_window": 8},
    "exaone_moe": {"num_experts_per_tok": 1},
    "mamba2": {"head_dim": 32, "n_groups": 1},
    "perceiver": {"max_position_embeddings": 32},
    "switch_transformers": {"decoder_start_token_id": 0},
    "t5": {"decoder_start_token_id": 0},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 1},
    "modernbert": {"local_attention": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xmod": {"default_language": "en_XX"},
}
CANNOT_PACK = {  # under transformers 5
    *("bart", "big_bird", "convbert", "deberta", "deberta-v2", "flaubert", "fnet", "funnel"),
    *("layoutlm", "longformer", "mbart", "mobilebert", "mra", "mvp", "neomme", "nystromformer"),
    *("perceiver", "reformer", "xlm", "yoso"),
}
EXTRA_LABELS = ("next_sentence_label", "sentence_order_label")


def classes(*tables):
    """Class name -> model type."""
    names = (getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES") for table in tables)
    return {name: kind for table in names for kind, name in table.items()}


def _shrunk(config_class, particular):
    defaults = config_class().to_dict()
    taken = inspect.signature(config_class.__init__).parameters
    values = {name: value for names, value in SMALL.items() for name in names}
    values |= {name: 0.0 for name in defaults if "drop" in name and type(defaults[name]) is float}
    values = {name: values[name] for name in values if name in defaults and name in taken}
    for name in config_class.sub_configs:
        if isinstance(part := getattr(config_class(), name, None), PretrainedConfig):
            values[name] = _shrunk(type(part), {}).to_dict()
    return config_class(**values | particular)


def supports(model, attention):
    flags = {"sdpa": "_supports_sdpa", "flash_attention_2": "_supports_flash_attn"}
    return attention == "eager" or getattr(model, flags[attention])


def build(name, kind, attention=None, **settings):
    config = _shrunk(CONFIG_MAPPING[kind], PARTICULAR.get(kind, {}) | settings)
    config._attn_implementation = attention
    with torch.device("meta"):
        size = sum(each.numel() for each in getattr(transformers, name)(config).parameters())
    if size > 2e7:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    return getattr(transformers, name)(config)


def collator():
    ids = {"pad_token_id": 0, "mask_token_id": 1, "special_token_ids": [2, 3]}
    return MLMCollator.from_ids(vocab_size=VOCAB, mlm_probability=0.3, **ids).fixed()


def rows(model):
    extra = [name for name in EXTRA_LABELS if name in inspect.signature(model.forward).parameters]
    return [
        {"input_ids": [2, *range(9 + size, 9 + 2 * size), 3], **dict.fromkeys(extra, size % 2)}
        for size in (30, 11, 18)
    ]


def table():
    """What `fast_model` gives each masked-LM class."""
    groups = defaultdict(list)
    for name, kind in sorted(classes("MASKED_LM").items()):
        model = fast_model(build(name, kind))
        model(**collator()(rows(model)))
        savings = savings_of(model)[-1]
        marks = (
            "no padding",
            "logits at targets only",
            "logits in chunks",
            "last layer at targets only",
        )
        key = tuple("yes" if saving in savings else "no" for saving in marks)
        groups[key].append(name.removesuffix("ForMaskedLM"))
    lines = [
        "| no padding | logits at targets only | in chunks | last layer | classes |",
        "|---" * 5 + "|",
    ]
    for key in sorted(groups, reverse=True):
        lines.append(f"| {' | '.join(key)} | {', '.join(groups[key])} |")
    return "\n".join(lines)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(table())
