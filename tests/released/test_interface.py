"""Every public name, argument and flag of the first release is still there."""

import inspect
import json
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest

import mlm_collator
from mlm_collator.cli.main import _parser as inspection_parser
from mlm_collator.pretrain.parser import new_parser

RELEASED = json.loads((Path(__file__).parent / "version_1" / "interface.json").read_text())


@pytest.mark.parametrize("name", RELEASED["homes"])
def test_a_name_imports_from_the_package(name):
    assert name in mlm_collator.__all__
    assert callable(getattr(mlm_collator, name))


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("corpus.builtin", "paragraphs"),
        ("masking", "decide"),
        ("pretrain", "main"),
        ("ragged", "Ragged"),
    ],
)
def test_so_does_what_the_docs_and_notebooks_name(module, name):
    assert callable(getattr(import_module(f"mlm_collator.{module}"), name))


@pytest.mark.parametrize("name", RELEASED["parameters"])
def test_every_call_that_was_valid_still_is(name):
    function = reduce(getattr, name.split("."), mlm_collator)
    now = [
        [p.name, p.kind.name, repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]
    then = RELEASED["parameters"][name]
    positional = [each for each in then if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional
    assert [each for each in then if each not in now] == []
    assert [each for each in now if each not in then and "empty" in each[2]] == []


@pytest.mark.parametrize("command", ["train", "inspect"])
def test_every_flag_takes_what_it_took(command):
    parser = new_parser({}) if command == "train" else inspection_parser()[1]["audit"]
    now = {flag: each for each in parser._actions for flag in each.option_strings or [each.dest]}
    for flag, then in RELEASED["flags"][command].items():
        now_takes_several = (then["nargs"], now[flag].nargs) == (None, "+")
        assert now[flag].nargs == then["nargs"] or now_takes_several, flag
        assert now[flag].choices is None or set(then["choices"]) <= set(now[flag].choices), flag
