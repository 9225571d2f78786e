"""Every private or undocumented name of transformers, Accelerate, `datasets` and torch that we use.

Each says why no public hook will do, and has a test that fails when it moves.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from argparse import ArgumentParser

    import datasets
    from torch import nn
    from torch.utils.data import DataLoader
    from transformers import Trainer

# datasets


def row_mapping(dataset: datasets.Dataset) -> datasets.table.Table | None:
    """The table rows that a shuffled or filtered dataset shows. `flatten_indices` would copy."""
    return dataset._indices


# transformers' models

ATTENTION_NAME = "_attn_implementation"  # of a config. There is a public setter, but no getter.


def attention_function(layer: nn.Module, name: str) -> Callable[..., Any]:
    """What a layer would call. The eager one is not registered: each model's file has its own."""
    if name != "eager":
        return sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS[name]
    owner = next(kind for kind in type(layer).__mro__ if "forward" in vars(kind))
    return sys.modules[owner.__module__].eager_attention_forward


@contextmanager
def saving_on_any_machine(model: nn.Module) -> Iterator[None]:
    """In transformers 5 only rank 0 writes weights, whatever `save_on_each_node` says."""
    vars(model)["should_save_on_this_rank"] = lambda is_main_process: is_main_process
    try:
        yield
    finally:
        vars(model).pop("should_save_on_this_rank", None)


# Trainer


def keep_columns(trainer: Trainer, names: Iterable[str]) -> None:
    """Spare these from `remove_unused_columns`, which publicly is all or nothing."""
    trainer._set_signature_columns_if_needed()
    trainer._signature_columns = list({*trainer._signature_columns, *names})


def take_loss_as_share(trainer: Trainer) -> None:
    """Stop Trainer from dividing by the accumulation steps. Only transformers 5 has a flag."""
    trainer.model_accepts_loss_kwargs = True


def split_column_filter(collate: Any) -> tuple[Any, list[str] | None]:
    """A loader's `collate_fn` -> the collator, and the columns that Trainer lets through to it."""
    from transformers.trainer_utils import RemoveColumnsCollator

    if isinstance(collate, RemoveColumnsCollator):
        return collate.data_collator, collate.signature_columns
    return collate, None


class OwnCheckpoints:
    """Ahead of Trainer among a class's bases, this hands each save to `save_checkpoint`.

    No callback comes just before a save, so none could have it written elsewhere.
    """

    save_checkpoint: Callable[[], None]

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        self.save_checkpoint()


def write_checkpoint(trainer: Any) -> None:
    """What Trainer does in place of `OwnCheckpoints`. Publicly it saves only the model."""
    super(OwnCheckpoints, trainer)._save_checkpoint(trainer.model_wrapped, None)


def push_checkpoint(trainer: Trainer, folder: str) -> None:
    """As `hub_strategy` says, which Trainer would do before the checkpoint is in its place."""
    trainer._push_from_checkpoint(folder)


def set_title(parser: ArgumentParser, title: str) -> None:
    """The heading of an `HfArgumentParser`'s flags, which it offers no way to group."""
    parser._optionals.title = title


# Accelerate


def torch_loader(loader: Any) -> DataLoader[Any]:
    """The loader inside a prepared one, which would only shadow an attribute that we set."""
    return getattr(loader, "base_dataloader", loader)


def stay_on_host(loader: Any) -> None:
    """Trainer prepares its loaders with no way to pass `device_placement=False`."""
    loader.device = None


def skip_batches(loader: Any, count: int) -> None:
    """In the loader that Trainer holds. `skip_first_batches` returns another."""
    loader.skip_batches = count


def forget_preparation(model: nn.Module) -> None:
    """Accelerate prepares a model once, even if that was to evaluate and so added no DDP."""
    vars(model)["_is_accelerate_prepared"] = False


# torch


def set_dataset(loader: DataLoader[Any], dataset: object) -> None:
    """A DataLoader refuses a new dataset, and a callback cannot give Trainer a new DataLoader."""
    vars(loader)["dataset"] = dataset


def on_replication(model: nn.Module, adjust: Callable[[nn.Module], None]) -> None:
    """`DataParallel` copies a module's attributes to its replicas, and offers no hook."""
    vars(model)["_replicate_for_data_parallel"] = partial(_replicate, model, adjust)


def _replicate(model: nn.Module, adjust: Callable[[nn.Module], None]) -> nn.Module:
    replica = type(model)._replicate_for_data_parallel(model)
    adjust(replica)
    return replica
