"""The private names that we use are where we think, do what we think, and stay in one file."""

import ast
import inspect
import re
from importlib import import_module

import datasets
import pytest
import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from support import ROOT, tiny_model, toy_collator, toy_rows, training_arguments
from torch.utils.data import DataLoader
from transformers import HfArgumentParser, Trainer, default_data_collator

from mlm_collator import compat


@pytest.fixture
def trainer(tmp_path):
    rows = [row | {"kept": 1, "dropped": 1} for row in toy_rows(8, 5, 5)]
    return Trainer(tiny_model(), training_arguments(tmp_path), default_data_collator, rows)


@pytest.fixture
def loader():
    return Accelerator(cpu=True).prepare(DataLoader([10, 11, 12]))


def test_row_mapping():
    rows = datasets.Dataset.from_dict({"a": [0, 1, 2]})
    assert compat.row_mapping(rows) is None
    assert compat.row_mapping(rows.select([2, 0])).column(0).to_pylist() == [2, 0]


@pytest.mark.parametrize("name", ["eager", "sdpa"])
def test_attention_function(name):
    model = tiny_model("esm", "eager")
    assert getattr(model.config, compat.ATTENTION_NAME) == "eager"
    function = compat.attention_function(model.esm.encoder.layer[0].attention.self, name)
    assert function.__name__ == f"{name}_attention_forward"


def test_keep_columns(trainer):
    compat.keep_columns(trainer, ["kept"])
    assert set(next(iter(trainer.get_train_dataloader()))) == {"input_ids", "kept"}


def test_take_loss_as_share(trainer):
    trainer.model_accepts_loss_kwargs, trainer.current_gradient_accumulation_steps = False, 4
    trainer.compute_loss = lambda *_, **__: torch.tensor(8.0, requires_grad=True)
    assert trainer.training_step(trainer.model, {"a": 1}, 5) == 2
    compat.take_loss_as_share(trainer)
    assert trainer.training_step(trainer.model, {"a": 1}, 5) == 8


def test_use_one_gpu(trainer):
    trainer.args._n_gpu = 4
    assert trainer.args.train_batch_size == 32
    compat.use_one_gpu(trainer.args)
    assert trainer.args.train_batch_size == 8


def test_split_column_filter(trainer):
    collator, columns = compat.split_column_filter(trainer.get_train_dataloader().collate_fn)
    assert (collator, "input_ids" in columns) == (default_data_collator, True)


def test_own_checkpoints_and_write_checkpoint(trainer, tmp_path):
    class Own(compat.OwnCheckpoints, Trainer):
        def save_checkpoint(self):
            if self.state.global_step == 2:
                compat.write_checkpoint(self)

    args = training_arguments(tmp_path, save_strategy="steps", save_steps=1, max_steps=3)
    Own(trainer.model, args, toy_collator(), toy_rows(8)).train()
    assert [path.parent.name for path in tmp_path.glob("*/optimizer.pt")] == ["checkpoint-2"]


def test_saving_on_any_machine(tmp_path):
    model, writers = tiny_model(), []
    if hasattr(model, "should_save_on_this_rank"):
        model.should_save_on_this_rank = lambda is_main: writers.append(is_main)
        model.save_pretrained(tmp_path)
        assert (writers, list(tmp_path.iterdir())) == ([True], [])
    with compat.saving_on_any_machine(model):
        model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").exists()


def test_set_title():
    compat.set_title(parser := HfArgumentParser([]), "heading")
    assert "\nheading:\n" in parser.format_help()


def test_torch_loader_and_set_dataset(loader):
    compat.set_dataset(compat.torch_loader(loader), [20, 21, 22])
    assert [int(batch) for batch in loader] == [20, 21, 22]


def test_is_exporting():
    seen = []

    class Asking(torch.nn.Module):
        def forward(self, x):
            seen.append(compat.is_exporting())
            return x + 1

    Asking()(torch.ones(1))
    torch.export.export(Asking(), (torch.ones(1),), strict=False)
    assert seen == [False, True]


def test_stay_on_host():
    loader = prepare_data_loader(DataLoader([1]), torch.device("meta"), put_on_device=True)
    assert next(iter(loader)).is_meta
    compat.stay_on_host(loader)
    assert next(iter(loader)).is_cpu


def test_pin_epoch(loader):
    compat.pin_epoch(loader, lambda: 7)
    loader.set_epoch(1)
    assert loader.iteration == 7


def test_skip_batches(loader):
    compat.skip_batches(loader, 2)
    assert [int(batch) for batch in loader] == [12]


def test_forget_preparation():
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)
    accelerator.prepare(accelerator.prepare(model))
    assert len(accelerator._models) == 1
    compat.forget_preparation(accelerator, model)
    accelerator.prepare(model)
    assert len(accelerator._models) == 2


def test_is_replica():
    assert "_replicate_for_data_parallel()" in inspect.getsource(torch.nn.parallel.replicate)
    model = torch.nn.Linear(1, 1)
    assert compat.is_replica(model._replicate_for_data_parallel())
    assert not compat.is_replica(model)


def test_no_other_file_names_what_a_library_keeps_private():
    """Every underscored attribute that a file reads is one that the package itself defines."""
    sources = [p for p in (ROOT / "mlm_collator").rglob("*.py") if p.name != "compat.py"]
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_bytes()))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    defined |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    defined |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    used = {node.attr for node in attributes if re.match("_[a-z]", node.attr)}
    assert used - defined <= {"_replace", "_asdict", "_exit"}
    assert {name for name in defined if re.match("_[a-z]", name)} & set(dir(Trainer)) == set()


def test_a_name_that_is_gone_is_never_set_in_silence(trainer, loader):
    class Renamed:
        pass

    del trainer.model_accepts_loss_kwargs
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)
    del accelerator.prepare(model)._is_accelerate_prepared
    for name, attempt in {
        "model_accepts_loss_kwargs": lambda: compat.take_loss_as_share(trainer),
        "_is_accelerate_prepared": lambda: compat.forget_preparation(accelerator, model),
        "_save_checkpoint": lambda: type("Own", (compat.OwnCheckpoints, Renamed), {}),
        "skip_batches": lambda: compat.skip_batches(Renamed(), 1),
        "device": lambda: compat.stay_on_host(Renamed()),
        "dataset": lambda: compat.set_dataset(Renamed(), []),
        "_save": lambda: type("Own", (compat.WholeWeights, Renamed), {}),
        "prepare": lambda: compat.overriding(Renamed(), prepare=None).__enter__(),
    }.items():
        with pytest.raises(RuntimeError, match=rf"relies on \w+\.{name},"):
            attempt()


CALLERS = [
    ("transformers.trainer", "Trainer"),
    ("accelerate.data_loader", "DataLoaderDispatcher"),
    ("torch._dynamo.convert_frame", "convert_frame"),
    ("torch.overrides", "handle_torch_function"),
    ("torch.distributed.distributed_c10d", "all_gather"),
]


@pytest.mark.parametrize(("module", "name"), CALLERS)
def test_the_modules_that_the_guards_look_for_on_the_stack_still_hold_that_code(module, name):
    assert getattr(import_module(module), name).__module__ == module
