"""What the tests share: downloads, real text, toy data, tiny models and real processes."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from mlm_collator import MLMCollator, SpanCorruptionCollator

ROOT = Path(__file__).parent.parent
HUB_NAMES = {
    "bert": "google-bert/bert-base-uncased",
    "bert-cased": "google-bert/bert-base-cased",
    "mbert": "google-bert/bert-base-multilingual-cased",
    "tiny-bert": "google/bert_uncased_L-2_H-128_A-2",
    "roberta": "FacebookAI/roberta-base",
    "xlm-r": "FacebookAI/xlm-roberta-base",
    "modernbert": "answerdotai/ModernBERT-base",
    "esm": "facebook/esm2_t6_8M_UR50D",
    "t5": "google-t5/t5-small",
    "gpt2": "openai-community/gpt2",
    "distilgpt2": "distilbert/distilgpt2",
}
PAD, MASK, CLS, SEP, VOCAB = 0, 1, 2, 3, 100


def missing(reason):
    """A user may lack a download or the corpus. CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@cache
def load_tokenizer(name, **settings):
    """Shared between tests, so ask for settings here and change none."""
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(HUB_NAMES[name], **settings)
    except OSError:
        missing(f"needs to download {HUB_NAMES[name]}")


def corpus_file(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        missing(f"needs the corpus file ../shared/data/{name}")
    return path


def corpus_lines(name, count=None):
    return corpus_file(name).read_text(encoding="utf-8").splitlines()[:count]


def toy_collator(vocab_size=VOCAB, cls=MLMCollator, **options):
    ids = {"pad_token_id": PAD, "mask_token_id": MASK, "special_token_ids": [CLS, SEP]}
    return cls.from_ids(vocab_size=vocab_size, **ids, **options)


def toy_spans(**options):
    """Its sentinels count down from 199."""
    marks = {"sentinel_ids": range(199, 99, -1), "closing_token_id": SEP}
    return toy_collator(200, SpanCorruptionCollator, **marks | options)


def toy_rows(count, shortest=5, longest=30, seed=0, vocab_size=VOCAB):
    """Framed rows with `shortest` to `longest` ordinary tokens."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(shortest, longest + 1, count)
    return [{"input_ids": [CLS, *rng.integers(4, vocab_size, n).tolist(), SEP]} for n in sizes]


def with_words(rows, seed=0):
    """The rows with `word_ids` that make words of one to a few tokens."""
    rng = np.random.default_rng(seed)
    words = [np.cumsum(rng.random(len(row["input_ids"]) - 2) < 0.6).tolist() for row in rows]
    return [{**row, "word_ids": [None, *ids, None]} for row, ids in zip(rows, words, strict=True)]


def numbered(rows):
    """The rows as a Trainer numbers them."""
    return [row | {"example_number": number} for number, row in enumerate(rows)]


def outcome(batch, mask_id=MASK):
    """(target, masked, random, kept), each of shape (batch, length)."""
    inputs, labels = np.asarray(batch["input_ids"]), np.asarray(batch["labels"])
    target, masked, kept = labels != -100, inputs == mask_id, inputs == labels
    return target, target & masked, target & ~masked & ~kept, kept


def unpadded(batch):
    """Each row's (inputs, labels), without its padding."""
    columns = (np.asarray(batch[name]) for name in ("input_ids", "labels", "attention_mask"))
    return [(x[real == 1].tolist(), y[real == 1].tolist()) for x, y, real in zip(*columns)]  # noqa: B905


def same_batch(one, other):
    return one.keys() == other.keys() and all(np.array_equal(one[k], other[k]) for k in one)


def tiny_model(family="bert", attention=None, dropout=0.0, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForMaskedLM

    particular = {
        "distilbert": {"hidden_dim": 32, "dropout": 0.0, "attention_dropout": 0.0},
        "esm": {"mask_token_id": MASK, "token_dropout": True, "position_embedding_type": "rotary"},
        "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2}
        | {"bos_token_id": CLS, "eos_token_id": SEP, "cls_token_id": CLS, "sep_token_id": SEP},
        "albert": {"embedding_size": 16},
        "electra": {"embedding_size": 8},
    }
    common = {
        "vocab_size": VOCAB,
        "pad_token_id": PAD,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 130,
        "hidden_dropout_prob": dropout,
        "attention_probs_dropout_prob": dropout,
    }
    config = AutoConfig.for_model(family, **common | particular.get(family, {}) | settings)
    torch.manual_seed(0)
    return AutoModelForMaskedLM.from_config(config, attn_implementation=attention)


def training_arguments(folder, **settings):
    from transformers import TrainingArguments

    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    return TrainingArguments(str(folder), **quiet | {"dataloader_pin_memory": False} | settings)


def toy_trainer(folder, model=None, collator=None, rows=None, extra=None, **settings):
    from mlm_collator import MLMTrainer

    rows = toy_rows(32) if rows is None else rows
    return MLMTrainer(
        model=tiny_model() if model is None else model,
        args=training_arguments(folder, **settings),
        data_collator=toy_collator() if collator is None else collator,
        train_dataset=rows,
        eval_dataset=rows,
        **extra or {},
    )


def weights(model):
    import torch

    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


@contextmanager
def rows_through(*layers):
    """Collects how many positions each call of these linear layers works on.

    It uses no hook, as a hook would turn `fast_model`'s savings off.
    """
    import torch

    seen = []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.nn.functional.linear and any(args[1] is x.weight for x in layers):
                seen.append(args[0].shape[:-1].numel())
            return func(*args, **kwargs or {})

    with Counting():
        yield seen


def launch_command(ranks):
    """`accelerate launch`. Without a GPU, --multi_gpu starts gloo ranks."""
    command = [sys.executable, "-m", "accelerate.commands.launch", f"--num_processes={ranks}"]
    if ranks == 1:
        return command
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [*command, "--multi_gpu", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]


def environment(**variables):
    """For a process that imports this module, and stays on the CPU."""
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    return os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""} | variables


def run(command, *, succeeds=True, env=None, **settings):
    result = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        encoding="utf-8",
        timeout=900,
        env=env or environment(),
        **settings,
    )
    assert (result.returncode == 0) == succeeds, result.stdout[-3000:] + result.stderr[-6000:]
    return result


def toy_text(lines=300, seed=0):
    """Sentences in which each word tells something about its neighbours."""
    rng = np.random.default_rng(seed)
    pairs = ["red fox", "old owl", "big bear", "wet frog", "shy deer", "grey wolf"]
    verbs = ["runs from", "looks at", "sits by", "talks to"]
    return [
        f"the {rng.choice(pairs)} {rng.choice(verbs)} a {rng.choice(pairs)}." for _ in range(lines)
    ]


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def toy_tokenizer(shift=0):
    return _trained_tokenizer(100 + shift)


@cache
def _trained_tokenizer(size):
    """The same in every process, so that a test with a seed has one result.

    Given a vocabulary too large to fill, WordPiece's trainer finds the same tokens each time, but
    gives them other ids. So they get their ids here, the shortest token first.
    """
    from tokenizers import Tokenizer

    from mlm_collator.pretrain.setup.tokenizer import SPECIAL, train, wrap

    state = json.loads(train(toy_text(), "wordpiece", 1000).to_str())
    pieces = state["model"]["vocab"].keys() - SPECIAL.values()
    ordered = sorted(pieces, key=lambda piece: (len(piece.removeprefix("##")), piece))
    tokens = [*SPECIAL.values(), *ordered][:size]
    state["model"]["vocab"] = {token: number for number, token in enumerate(tokens)}
    return wrap(Tokenizer.from_str(json.dumps(state)), 128)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def fresh_environment(folder):
    """A virtual environment's Python, which sees the libraries here but not this package."""
    run([sys.executable, "-m", "venv", folder])
    libraries = Path(np.__file__).parent.parent
    site = next(folder.glob("lib/python*/site-packages"))
    (site / "libraries.pth").write_text(str(libraries))  # a path alone: editable hooks do not run
    return folder / "bin" / "python"
