"""The sentinels of T5's relatives, and texts that hold one."""

import json
import string

import pytest
import torch
from support import SEP, load_tokenizer, toy_spans
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from mlm_collator import SpanCorruptionCollator
from mlm_collator.corpus.chunking import RowFormat
from mlm_collator.evaluation.metrics import sums_for
from mlm_collator.objectives.sentinels import as_plain_text, sentinels_of

KETTLES = "the kettle in room 0 is broken again the kettle in room 1 is broken again"


def mt5(*more):
    """Its sentinels are ordinary pieces, from 129 down."""
    sentinels = [f"▁<extra_id_{number}>" for number in range(99, -1, -1)]
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase, *sentinels, *more]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 2))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    names = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **names)


def test_byt5_uses_its_last_bytes_downwards():
    collator = SpanCorruptionCollator(ByT5Tokenizer(), seed=0)
    ids = collator([collator.tokenizer(KETTLES)])["input_ids"]
    assert ids[ids > 130].tolist() == [258, 257, 256, 255]


def test_mt5_uses_its_own_pieces_even_beside_added_ones():
    tokenizer = mt5()
    collator = SpanCorruptionCollator(tokenizer, seed=0)
    assert (collator([tokenizer("kettle " * 9)])["labels"][0, 0], len(tokenizer)) == (129, 130)
    tokenizer.add_tokens([f"<extra_id_{number}>" for number in range(100)], special_tokens=True)
    assert sentinels_of(tokenizer) == tuple(range(129, 29, -1))


def test_a_row_skips_the_sentinels_that_its_text_holds():
    batch = toy_spans(mlm_probability=1)([[199, 5, 197, SEP], [5, 6, 7, SEP]])
    assert batch["input_ids"].tolist() == [[198, SEP], [199, SEP]]
    assert batch["labels"].tolist() == [[198, 199, 5, 197, SEP], [199, 5, 6, 7, SEP]]
    with pytest.raises(ValueError, match="1 sentinels, and there are 0 that are not part of"):
        toy_spans(mlm_probability=1)([[*range(100, 200)]])

    t5 = SpanCorruptionCollator(load_tokenizer("t5"), mlm_probability=1)
    batch = t5([t5.tokenizer("<extra_id_0> marks a gap")])
    assert batch["input_ids"].tolist() == [[32_099, 32_098, 1]]


def test_bytes_that_byt5_has_as_sentinels_are_hidden_and_scored_as_text():
    collator = SpanCorruptionCollator(ByT5Tokenizer(), mlm_probability=0.25, seed=0)
    ids = collator.tokenizer("水壶坏了，没有茶。الإبريق" * 12)["input_ids"]  # 492 bytes
    batch, sentinels = collator([ids] * 20), set(sentinels_of(collator.tokenizer))
    for shown, wanted in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True):
        spans = {}
        for token in wanted[:-1]:
            if token not in ids:
                span = spans[token] = []
            else:
                span.append(token)
        assert [token for each in shown for token in spans.get(each, [each])] == ids
        assert (len(spans), sum(map(len, spans.values()))) == (41, 123)
        assert min(spans) < max(sentinels.intersection(ids))  # so some were skipped
    sums, count = sums_for(collator), batch["labels"].numel()
    sums.add(torch.zeros(count), torch.zeros(count), batch)
    assert sums.metrics()["masked_targets"] == 20 * 123


def test_a_length_that_byt5_was_allowed_holds_for_a_row_of_every_byte():
    collator = SpanCorruptionCollator(ByT5Tokenizer(), denoisers=[{"rate": 0.5}], seed=0)
    collator.check_length(800)
    with pytest.raises(ValueError, match="there are 136 that are not part of its text"):
        collator.check_length(850)
    inputs = collator([[3 + byte % 0xF5 for byte in range(799)] + [1]])["input_ids"]
    assert len(inputs[inputs >= 3 + 0xF5].unique()) == 133


@pytest.mark.parametrize("kind", ["blocks", "lines"])
@pytest.mark.parametrize("name", ["t5", "mt5", "byt5"])
def test_a_corpus_that_spells_a_sentinel_is_read_as_text(name, kind):
    makers = {"t5": lambda: load_tokenizer("t5"), "mt5": lambda: mt5(*"<_0123456789>")}
    tokenizer, text = makers.get(name, ByT5Tokenizer)(), "see <extra_id_0> <extra_id_17>"
    layout = RowFormat(tokenizer, kind, 64, as_plain_text(tokenizer, sentinels_of(tokenizer)))
    (ids,) = layout.tokenize(layout.pieces(text)).rows["input_ids"].to_pylist()
    tokens = tokenizer.convert_ids_to_tokens(ids[:-1])
    assert not [token for token in tokens if "extra_id" in token]
    assert "".join(tokens).replace("▁", " ").replace("<unk>", "<").strip() == text


def test_a_collator_saved_before_denoisers_keeps_the_sentinels_that_it_had(tmp_path):
    SpanCorruptionCollator(ByT5Tokenizer()).save_pretrained(tmp_path)
    assert SpanCorruptionCollator.from_pretrained(tmp_path).plan.marks[:2] == [258, 257]
    settings = json.loads((path := tmp_path / "mlm_collator.json").read_text())
    for name in ("denoisers", "mode_prefixes", "full_stop_ids"):
        del settings["options"][name]
    path.write_text(json.dumps(settings))
    SpanCorruptionCollator.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    assert SpanCorruptionCollator.from_pretrained(tmp_path / "again").plan.marks[:2] == [259, 260]
