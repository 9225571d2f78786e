import re
from xml.etree import ElementTree

import pytest
from support import load_tokenizer, toy_collator, toy_rows, toy_text, toy_tokenizer, write_lines
from transformers import DataCollatorForLanguageModeling

from mlm_collator import MLMCollator, explain
from mlm_collator.cli.main import main


def test_the_stages_are_those_of_a_real_call():
    collator, row = toy_collator(mlm_probability=0.5).fixed(), toy_rows(1, 20, 20)[0]
    stages, batch = explain(collator, row).stages, collator([row])
    assert list(stages) == [
        "tokens",
        "eligible",
        "selected",
        "mask",
        "random",
        "keep",
        "inputs",
        "labels",
    ]
    assert [sum(stages[name]) for name in list(stages)[1:6]] == [20, 10, 8, 1, 1]
    assert list(map(int, stages["inputs"])) == batch["input_ids"][0].tolist()
    assert list(map(int, stages["labels"])) == batch["labels"][0].tolist()


def test_text_is_aligned_and_fits_the_terminal(bert, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    blocks = str(explain(MLMCollator(bert), "the kettle is unbelievably broken " * 4)).split("\n\n")
    assert len(blocks) > 2
    for lines in map(str.splitlines, blocks):
        starts = [[word.start() for word in re.finditer(r"\S+", line)] for line in lines]
        assert starts[0] == starts[-2] == starts[-1]
        assert max(map(len, lines)) <= 60


def test_tokens_stay_text_in_html():
    explanation = explain(
        MLMCollator(load_tokenizer("roberta"), mlm_probability=0.5), "<b> & </td> x y"
    )
    page = ElementTree.fromstring(explanation._repr_html_())
    assert {element.tag for element in page.iter()} == {"div", "table", "tr", "th", "td", "bdi"}
    assert {"<s>", "<mask>"} <= set(page.itertext())
    assert page.get("dir") == "ltr"


@pytest.mark.parametrize("name", ["mbert", "roberta"])
def test_arabic_reads_right_to_left(name):
    explanation = explain(MLMCollator(load_tokenizer(name)), "كتب الولد الدرس في البيت")
    assert ElementTree.fromstring(explanation._repr_html_()).get("dir") == "rtl"


def test_another_collator_is_pointed_to_audit(bert):
    with pytest.raises(TypeError, match="audit measures any collator"):
        explain(DataCollatorForLanguageModeling(bert), "text")


def test_the_command_does_both(tmp_path, capsys):
    toy_tokenizer().save_pretrained(tmp_path)
    text = write_lines(tmp_path / "text.txt", [" ".join(toy_text(9, seed)) for seed in range(100)])
    outputs = [f"--html={tmp_path}/a.html", f"--plot={tmp_path}/a.png"]
    main([str(tmp_path), str(text), "--unit=word", "--mlm_probability=0.3", *outputs])
    printed = capsys.readouterr().out
    rates = re.search(r"interval\) +([\d.]+)%.* ([\d.]+)%", printed).groups()
    assert list(map(float, rates)) == pytest.approx([30, 30], abs=1.5)
    assert "[MASK]" in printed
    assert "[MASK]" in (tmp_path / "a.html").read_text()
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match=r"error: .*nothing\.txt does not exist"):
        main([str(tmp_path), "nothing.txt"])
