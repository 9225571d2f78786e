"""The notebooks run from top to bottom, at a reduced size, and are committed with their outputs."""

import re

import datasets
import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT, corpus_lines, load_tokenizer, write_lines

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def execute(number, folder, **parameters):
    """Run a notebook with new values for those in its "parameters" cell. Returns what it shows."""
    notebook = nbformat.read(NOTEBOOKS[number - 1], as_version=4)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            assert all(f"{name} = " in cell.source for name in parameters)
            cell.source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": folder}}).execute()
    return "".join(out.get("text") or out.data["text/plain"] for out in outputs(notebook))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def test_step_by_step(tmp_path):
    load_tokenizer("bert")
    shown = execute(1, tmp_path)
    assert re.search(r"the model sees: .*kettle.*\[MASK\]", shown)
    assert "12 + 2 + 2 = 16" in shown
    assert shown.count("of the sequences") == 2  # 12/1/2 and 12/2/1


def test_do_the_rates_hold(tmp_path):
    load_tokenizer("bert")
    shown = execute(2, tmp_path, PARAGRAPHS=500, STEPS=3, SEEDS=[0])
    assert "torch.randn" in shown
    assert "difference" in shown


def test_arabic_word_embeddings(tmp_path):
    text = write_lines(tmp_path / "arabic.txt", corpus_lines("ar_valid.txt"))
    assert "فرنسا" in execute(3, tmp_path, TEXT_FILE=str(text), STEPS=5)
    sizes, *lines = (tmp_path / "arabic.vec").read_text(encoding="utf-8").splitlines()
    assert {f"{len(lines)} {len(line.split(' ')) - 1}" for line in lines} == {sizes}


def test_with_no_file_the_arabic_notebook_reads_the_start_of_a_stream(tmp_path, monkeypatch):
    articles = iter([{"text": "قال"}] * 100)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: articles)
    cells = nbformat.read(NOTEBOOKS[2], as_version=4).cells
    names = {"TEXT_FILE": tmp_path / "missing.txt", "CHARACTERS": 10}
    exec(next(cell.source for cell in cells if "load_dataset(" in cell.source), names)
    assert names["text"] == "قال\n" * 3


def test_a_bert_that_writes(tmp_path):
    load_tokenizer("tiny-bert")
    shown = execute(4, tmp_path, STEPS=2, LENGTH=12)
    assert "perplexity, at most" in shown
    assert shown.count("return none") == 2


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_committed_outputs_come_from_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert not [out for out in outputs(notebook) if out.get("name") == "stderr" or "ename" in out]
