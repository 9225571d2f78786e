"""Every private or undocumented name of another library that we use.

Each says why no public hook will do, and has a test that fails when it moves. Reading a name that
is gone raises by itself. Setting or overriding one would do nothing, so `require` checks it first.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from argparse import Action, ArgumentParser

    import datasets
    from accelerate import Accelerator
    from torch import Tensor, nn
    from torch.utils.data import DataLoader
    from transformers import Trainer

Hooks = dict[int, Callable[..., Any]]


def require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            kind = owner if isinstance(owner, type) else type(owner)
            raise RuntimeError(
                f"mlm_collator relies on {kind.__name__}.{name}, which this release of "
                f"{kind.__module__.partition('.')[0]} lacks. Upgrade mlm_collator, or use an "
                "older release."
            )


@contextmanager
def overriding(target: object, **values: object) -> Iterator[None]:
    """Set attributes for a while. Trainer's methods take much from them, and not as arguments."""
    require(target, *values)
    own = vars(target)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)


def _transformers_version() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2]))


def frames(*prefixes: str) -> Iterator[FrameType]:
    """The calls in progress in these modules or packages, innermost first. Each ends with a dot."""
    frame = inspect.currentframe()
    while frame is not None:
        if module_of(frame).startswith(prefixes):
            yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


# datasets


def row_mapping(dataset: datasets.Dataset) -> datasets.table.Table | None:
    """The table rows that a shuffled or filtered dataset shows. `flatten_indices` would copy."""
    return dataset._indices


# transformers' models

ATTENTION_NAME = "_attn_implementation"  # of a config. There is a public setter, but no getter.


def registered_loss(model: nn.Module) -> object:
    """What the model's `loss_function` falls back on. Reading that property may log a warning."""
    from transformers.loss.loss_utils import LOSS_MAPPING

    return LOSS_MAPPING.get(getattr(model, "loss_type", None))


def attention_function(layer: nn.Module, name: str) -> Callable[..., Any]:
    """What a layer would call. The eager one is not registered: each model's file has its own."""
    if name != "eager":
        return sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS[name]
    owner = next(kind for kind in type(layer).__mro__ if "forward" in vars(kind))
    return sys.modules[owner.__module__].eager_attention_forward


def saving_on_any_machine(model: nn.Module) -> AbstractContextManager[None]:
    """Recent releases let only rank 0 write weights, whatever `save_on_each_node` says.

    In earlier ones, and for a model that is not transformers' own, the rank that is asked writes.
    """
    expected = _transformers_version() >= (5, 27) and hasattr(type(model), "base_model_prefix")
    if not (expected or hasattr(type(model), "should_save_on_this_rank")):
        return nullcontext()
    return overriding(model, should_save_on_this_rank=lambda is_main_process: is_main_process)


# Trainer


def keep_columns(trainer: Trainer, names: Iterable[str]) -> None:
    """Spare these from `remove_unused_columns`, which publicly is all or nothing."""
    trainer._set_signature_columns_if_needed()
    trainer._signature_columns = list({*trainer._signature_columns, *names})


def take_loss_as_share(trainer: Trainer) -> None:
    """Stop Trainer from dividing by the accumulation steps. Only transformers 5 has a flag."""
    require(trainer, "model_accepts_loss_kwargs")
    trainer.model_accepts_loss_kwargs = True


def calling_trainer() -> Any:
    """The Trainer that is inspecting a model right now, or None. It never tells the model."""
    frame = next(frames("transformers.trainer."), None)
    return None if frame is None else frame.f_locals.get("self")


class WantsStepCount:
    """As a model's `accepts_loss_kwargs`, this makes Trainer pass `num_items_in_batch`.

    Trainer then no longer divides by the accumulation steps. So it is true only for a Trainer whose
    own `compute_loss` hands the count on, and otherwise what it would be for the plain model.
    """

    def __init__(self, plain: bool) -> None:
        self.plain = plain

    def __bool__(self) -> bool:
        trainer = calling_trainer()
        if trainer is None or trainer.compute_loss_func is not None:
            return self.plain
        if trainer.label_smoother is not None and _transformers_version() < (5,):
            return False  # its label smoother takes no count
        return self.plain or trainer.compute_loss.__module__.startswith("transformers.")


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

    def __init_subclass__(cls) -> None:
        require(cls.__mro__[cls.__mro__.index(OwnCheckpoints) + 1], "_save_checkpoint")

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        self.save_checkpoint()


def write_checkpoint(trainer: Any) -> None:
    """What Trainer does in place of `OwnCheckpoints`. Publicly it saves only the model."""
    super(OwnCheckpoints, trainer)._save_checkpoint(trainer.model_wrapped, None)


def set_title(parser: ArgumentParser, title: str) -> None:
    """The heading of an `HfArgumentParser`'s flags, which it offers no way to group."""
    require(parser._optionals, "title")
    parser._optionals.title = title


def actions(parser: ArgumentParser) -> list[Action]:
    """A parser's flags. argparse can list them only as help text."""
    return parser._actions


# Accelerate


def torch_loader(loader: Any) -> DataLoader[Any]:
    """The loader inside a prepared one, which would only shadow an attribute that we set."""
    return loader.base_dataloader if type(loader).__module__.startswith("accelerate.") else loader


def is_dispatching_batches() -> bool:
    """Whether this rank is fetching a batch to broadcast, as it does under `dispatch_batches`."""
    callers = [frame.f_code.co_name for frame in frames("accelerate.data_loader.")]
    if not (callers and torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    require(sys.modules["accelerate.data_loader"].DataLoaderDispatcher, "_fetch_batches")
    return "_fetch_batches" in callers


def stay_on_host(loader: Any) -> None:
    """Trainer prepares its loaders with no way to pass `device_placement=False`."""
    require(loader, "device")
    loader.device = None


def pin_epoch(loader: Any, epoch: Callable[[], int]) -> None:
    """Have a prepared loader take `epoch()`, whichever epoch Trainer tells it."""
    set_epoch = loader.set_epoch
    loader.set_epoch = lambda _: set_epoch(epoch())


def skip_batches(loader: Any, count: int) -> None:
    """In the loader that Trainer holds. `skip_first_batches` returns another."""
    require(loader, "skip_batches")
    loader.skip_batches = count


def forget_preparation(accelerator: Accelerator, model: nn.Module) -> None:
    """Accelerate prepares a model once, even if that was to evaluate and so added no DDP."""
    if model in accelerator._models:
        require(model, "_is_accelerate_prepared")
    vars(model)["_is_accelerate_prepared"] = False


# torch


def children(module: nn.Module) -> list[nn.Module]:
    """`Module.children` takes ten times as long, and this runs for every module at every step."""
    return [child for child in module._modules.values() if child is not None]


def hooks(module: Any) -> tuple[Hooks, ...]:
    """A module's hooks, by kind. They can be registered publicly, but not listed."""
    forward = module._forward_pre_hooks, module._forward_hooks
    return *forward, module._backward_pre_hooks, module._backward_hooks


def global_hooks() -> tuple[Hooks, ...]:
    """Those that run for every module."""
    owner: Any = torch.nn.modules.module
    forward = owner._global_forward_pre_hooks, owner._global_forward_hooks
    return *forward, owner._global_backward_pre_hooks, owner._global_backward_hooks


def uncompiled(function: Callable[..., Any]) -> Any:
    """`torch.compiler.disable`, less its import of the compiler, which takes a worker seconds."""
    return torch._disable_dynamo(function)


def scatter_module() -> str:
    """Where `DataParallel` splits its inputs among the replicas."""
    return f"{torch.nn.parallel._functions.Scatter.__module__}."


def in_func_transform() -> bool:
    """Whether `torch.func.grad` or `vmap` is running, whose tensors NumPy cannot read."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def flash_attention(
    tensors: list[Tensor],
    cu_seqlens: Tensor,
    max_seqlen: int,
    scale: float | None,
    dropout: float,
    half_window: int | None,
) -> Tensor:
    """Attention on a flat row. The public `varlen_attn` wraps this operator, less its dropout."""
    return torch.ops.aten._flash_attention_forward(
        *tensors, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout, False, False,
        scale=scale, window_size_left=half_window, window_size_right=half_window,
    )[0]  # fmt: skip


def copy_each(targets: list[Tensor], stacked: Tensor) -> None:
    """In one launch, where `copy_` takes one for each tensor."""
    torch._foreach_copy_(targets, stacked.unbind())


# `GradScaler` gives an optimizer that has the first attribute the other two, as tensors. Its step
# then unscales the gradients, or does nothing, with no wait for the device.
SKIPS_ON_DEVICE, GRAD_SCALE, FOUND_INF = "_step_supports_amp_scaling", "grad_scale", "found_inf"


def set_dataset(loader: DataLoader[Any], dataset: object) -> None:
    """A DataLoader refuses a new dataset, and a callback cannot give Trainer a new DataLoader."""
    require(loader, "dataset")
    vars(loader)["dataset"] = dataset


def on_replication(model: nn.Module, adjust: Callable[[nn.Module], None]) -> None:
    """`DataParallel` copies a module's attributes to its replicas, and offers no hook."""
    require(model, "_replicate_for_data_parallel")
    vars(model)["_replicate_for_data_parallel"] = partial(_replicate, model, adjust)


def _replicate(model: nn.Module, adjust: Callable[[nn.Module], None]) -> nn.Module:
    replica = type(model)._replicate_for_data_parallel(model)
    adjust(replica)
    return replica
