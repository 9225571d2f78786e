"""Scores of protein variants, against a plain loop and from the command line."""

import csv

import pytest
import torch
from support import load_tokenizer, tiny_model

from mlm_collator import score_mutations
from mlm_collator.cli.main import main

PROTEIN = "MQIFVKTLTGKTITLEVEPS"


@pytest.fixture(scope="module")
def esm():
    tokenizer = load_tokenizer("esm")
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 1, "mask_token_id": 32}
    return tiny_model("esm", dropout=0.5, initializer_range=0.5, **ids), tokenizer


@torch.no_grad()
def plain(model, tokenizer, sequence, variant, scored=None):
    changes = {int(each[1:-1]): each[-1] for each in variant.split(":")}
    ids = torch.tensor(tokenizer(sequence)["input_ids"])
    hidden = ids.index_fill(0, torch.tensor(list(changes)), tokenizer.mask_token_id)
    values = model.eval()(hidden[None]).logits[0].log_softmax(-1)
    new = {at: tokenizer.convert_tokens_to_ids(letter) for at, letter in changes.items()}
    return sum(values[at, new[at]] - values[at, ids[at]] for at in scored or new).item()


def test_variants_score_as_in_a_plain_loop(esm):
    variants = ["V5H", "M1A:S20W", "V5K", "V5V", "K6R:V5H"]
    expected = [plain(*esm, PROTEIN, each) for each in variants]
    esm[0].train()
    result = score_mutations(*esm, PROTEIN, variants, batch_tokens=50)
    assert esm[0].training
    assert (result.variants, list(result.scores)) == (variants, pytest.approx(expected, abs=1e-3))
    typed = score_mutations(*esm, " mqifvktltg\nktitlEVEPS", [" v5h, k6r", "wt"])
    assert typed.scores == pytest.approx([expected[-1], 0], abs=1e-3)


def test_every_substitution_costs_one_pass_for_each_position(esm):
    rows, layer = [], esm[0].esm.embeddings.word_embeddings
    with layer.register_forward_hook(lambda _, ids, __: rows.extend(ids[0].tolist())):
        result = score_mutations(*esm, PROTEIN)
    assert len(set(result.variants)) == 19 * 20
    assert sum(len(row) == 22 for row in rows) == 20
    assert result.scores[200] == pytest.approx(plain(*esm, PROTEIN, result.variants[200]), abs=1e-3)


def test_variants_may_be_numbered_from_any_position(esm):
    with pytest.raises(ValueError, match="first_position"):
        score_mutations(*esm, PROTEIN, "V28H")
    found = score_mutations(*esm, PROTEIN, "V28H", first_position=24).scores
    assert found == pytest.approx([plain(*esm, PROTEIN, "V5H")], abs=1e-4)


def test_a_long_protein_is_scored_in_windows(esm):
    variants = ["M1A", "G10A", "S20A", "T7A:T14A", "M1A:S20A"]
    expected = [
        plain(*esm, PROTEIN[:8], "M1A"),
        plain(*esm, PROTEIN[5:13], "G5A"),
        plain(*esm, PROTEIN[12:], "S8A"),
        plain(*esm, PROTEIN[6:14], "T1A:T8A"),
    ]
    scores = score_mutations(*esm, PROTEIN, variants, max_length=10).scores
    assert scores == pytest.approx([*expected, expected[0] + expected[2]], abs=1e-3)


@pytest.mark.parametrize(
    ("sequence", "variant", "cause"),
    [
        (PROTEIN, "A5H", "A5H .* position 5, counted from 1, holds V and not A"),
        (PROTEIN, "V5H:S0A", "V5H:S0A .* positions 1 to 20"),
        (PROTEIN, "S21A", "positions 1 to 20"),
        (PROTEIN, "V5H:V5K", "twice"),
        (PROTEIN, "V5J", "no residue J"),
        (PROTEIN, "V5del", "such as A46I"),
        (PROTEIN, None, "got None"),
        ("MQ1F", "M1A", "'1', as at position 3"),
        ("", "M1A", "one protein's letters"),
    ],
)
def test_what_cannot_be_scored_is_refused_by_name(esm, sequence, variant, cause):
    with pytest.raises(ValueError, match=cause):
        score_mutations(*esm, sequence, ["M1A", variant])


def test_a_tokenizer_that_joins_residues_is_refused(bert):
    with pytest.raises(ValueError, match="a token for each residue"):
        score_mutations(tiny_model(vocab_size=len(bert)), bert, PROTEIN)


@pytest.fixture
def files(esm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for each in esm:
        each.save_pretrained("model")
    (tmp_path / "p.fasta").write_text(f">one\n{PROTEIN[:9]}\n{PROTEIN[9:]}*\n")
    return tmp_path


@pytest.mark.parametrize(
    ("content", "header"),
    [
        ("mutant,score\nV5H,0.5\nV5H:K6R,1\n", ["mutant", "score", "model_score"]),
        (
            "\ufeffMy scan;\r\n;\r\nid;Variant \r\n1;V5H\r\n\r\n2;V5H,K6R",
            ["id", "Variant ", "score"],
        ),
        ("note\tmutation\na, b\tV5H\n\tV5H:K6R\n", ["note", "mutation", "score"]),
        ("mutant,y,y\nV5H,1,2\nV5H:K6R,3,4\n", ["mutant", "y", "y.1", "score"]),
        ("V5H\n\nV5H:K6R\n", ["variant", "score"]),
    ],
)
def test_a_table_of_variants_gains_a_column(esm, files, content, header):
    (files / "in.csv").write_text(content, encoding="utf-8")
    main(["mutations", "model", "p.fasta", "in.csv", "--output=out.csv"])
    first, *rows = csv.reader((files / "out.csv").read_text().splitlines())
    expected = [plain(*esm, PROTEIN, each) for each in ("V5H", "V5H:K6R")]
    assert (first, [float(row[-1]) for row in rows]) == (header, pytest.approx(expected, abs=1e-3))


def test_the_command_scans_by_default_and_spares_files(files, capsys):
    main(["mutations", "model", PROTEIN])
    assert len(capsys.readouterr().out.splitlines()) == 1 + 19 * 20
    (files / "in.csv").write_text("change,y\nV5H,1\n")
    (files / "two.fa").write_text(">a\nMK\n>b\nMK\n")
    (files / "two.txt").write_text("MK\nMK\n")
    for words, cause in [
        ("p.fasta in.csv --output=in.csv", "in.csv exists"),
        ("p.fasta in.csv", "no column named variant"),
        ("two.fa", "must hold one sequence"),
        ("two.txt", "must hold one sequence"),
        ("protein", "protein does not exist"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            main(["mutations", "model", *words.split()])
