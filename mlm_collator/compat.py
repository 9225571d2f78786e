"""Every private or undocumented name of another library that we use.

Each says why no public hook will do, and has a test that fails when it moves. Reading a name that
is gone raises by itself. Setting or overriding one would do nothing, so `require` checks it first.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from types import CodeType, MethodType
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from argparse import Action, ArgumentParser

    import datasets
    from accelerate import Accelerator
    from torch import Tensor, nn
    from torch.utils.data import DataLoader
    from transformers import Trainer, TrainingArguments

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


def never_saved(model: nn.Module) -> set[str]:
    """The tensors that `save_pretrained` leaves out on purpose, such as a table of sines."""
    return set(getattr(model, "_keys_to_ignore_on_save", None) or ())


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


def use_given_batch_size(trainer: Trainer) -> None:
    """On a resume, transformers 4 takes the checkpoint's, whatever the arguments say."""
    require(trainer, "_train_batch_size")
    trainer._train_batch_size = trainer.args.train_batch_size


def use_one_gpu(args: TrainingArguments) -> None:
    """One process would drive every visible GPU through `DataParallel`, and no flag says not to."""
    require(args, "_n_gpu")
    args._n_gpu = 1


def label_smoother_takes_count() -> bool:
    """Whether Trainer's label smoothing divides by `num_items_in_batch`, or averages each batch."""
    return _transformers_version() >= (5,)


def split_column_filter(collate: Any) -> tuple[Any, list[str] | None]:
    """A loader's `collate_fn` -> the collator, and the columns that Trainer lets through to it."""
    from transformers.trainer_utils import RemoveColumnsCollator

    if isinstance(collate, RemoveColumnsCollator):
        return collate.data_collator, collate.signature_columns
    return collate, None


class WholeWeights:
    """Ahead of Trainer among a class's bases, this has the class check each save and reload.

    Trainer only logs the tensors that a reload left out, and tells no callback of them.
    """

    state: Any
    _state_to_save: Callable[[dict[str, Tensor] | None], dict[str, Tensor] | None]
    _finish_reloading: Callable[[str, list[str]], None]  # the checkpoint, and the names not in it

    def __init_subclass__(cls) -> None:
        trainer = cls.__mro__[cls.__mro__.index(WholeWeights) + 1]
        require(trainer, "_save", "_load_from_checkpoint", "_load_best_model")

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        trainer: Any = super()
        trainer._save(output_dir, state_dict=self._state_to_save(state_dict))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        trainer: Any = super()
        with self._reloading(resume_from_checkpoint):
            trainer._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        trainer: Any = super()
        best = self.state.best_model_checkpoint
        if not Path(best).is_dir():
            raise ValueError(
                f"The best checkpoint, {best}, is gone, so the model is that of the last step. "
                "Put that folder back and resume, or turn load_best_model_at_end off."
            )
        with self._reloading(best):
            trainer._load_best_model()

    def _reloading(self, checkpoint: str) -> AbstractContextManager[None]:
        def finish(result: Any) -> None:
            self._finish_reloading(checkpoint, result.missing_keys)

        return overriding(self, _issue_warnings_after_load=finish)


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


def batch_dispatcher() -> CodeType:
    """What fetches a batch to broadcast, under `dispatch_batches`. No collator is told of it."""
    from accelerate.data_loader import DataLoaderDispatcher

    return DataLoaderDispatcher._fetch_batches.__code__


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


# What `Accelerator.prepare` puts on a model. Under mixed precision it wraps `forward` in autocast.
PREPARATION = ("forward", "_original_forward", "_is_accelerate_prepared")


@contextmanager
def beneath_autocast(model: nn.Module) -> Iterator[None]:
    """Take Accelerate's autocast off `forward`, and afterwards put it on what `forward` is then."""
    from accelerate.utils import convert_outputs_to_fp32

    attributes, autocast = vars(model), _outermost_autocast(model)
    if autocast is not None:
        attributes["forward"] = attributes["_original_forward"]
    yield
    if "_original_forward" in attributes:  # what `unwrap_model` goes back to
        attributes["_original_forward"] = model.forward
    if autocast is not None:
        forward = convert_outputs_to_fp32(autocast(type(model).forward))
        attributes["forward"] = MethodType(forward, model)


def _outermost_autocast(model: nn.Module) -> torch.autocast | None:
    """Accelerate's, unless other code has wrapped it since. Only a closure holds its settings."""
    from accelerate.utils.operations import ConvertOutputsToFp32

    converter = getattr(vars(model).get("forward"), "__wrapped__", None)
    if not isinstance(converter, ConvertOutputsToFp32) or "_original_forward" not in vars(model):
        return None
    return inspect.getclosurevars(converter.model_forward).nonlocals.get("autocast_instance")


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


def tables(module: nn.Module) -> tuple[dict[Any, Any], ...]:
    """Where a module keeps its children, hooks and buffers. These change in place."""
    return module._modules, module._buffers, *hooks(module)


def global_hooks() -> tuple[Hooks, ...]:
    """Those that run for every module."""
    owner: Any = torch.nn.modules.module
    forward = owner._global_forward_pre_hooks, owner._global_forward_hooks
    return *forward, owner._global_backward_pre_hooks, owner._global_backward_hooks


def writes_to(values: object) -> int:
    """How often a tensor has been changed in place. Only autograd's own count tells."""
    return values._version if isinstance(values, torch.Tensor) and not values.is_inference() else 0


def is_flattened_by_fsdp(weight: Tensor) -> bool:
    """FSDP 1 leaves its weights plain parameters, of which it may keep gathered copies."""
    return getattr(weight, "_fsdp_flattened", False)


def uncompiled(function: Callable[..., Any]) -> Any:
    """`torch.compiler.disable`, less its import of the compiler, which takes a worker seconds."""
    return torch._disable_dynamo(function)


def keep_out_of_graphs(kind: type) -> None:
    """Have the compiler leave a tensor subclass to Python. `CrossEntropyLoss` would bypass it.

    A loader's worker compiles nothing, and is spared the import. Torch 2.6 traces no subclass.
    """
    if torch.utils.data.get_worker_info() is None:
        config = import_module("torch._dynamo.config")
        if hasattr(config, "nontraceable_tensor_subclasses"):
            config.nontraceable_tensor_subclasses.add(kind)


def scatter_module() -> str:
    """Where `DataParallel` splits its inputs among the replicas."""
    return f"{torch.nn.parallel._functions.Scatter.__module__}."


def in_func_transform() -> bool:
    """Whether `torch.func.grad` or `vmap` is running, whose tensors NumPy cannot read."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


# Torch 2.6 has no flag for exporting. There, only `torch.export` sets the one for compiling.
_EXPORT_FLAG = "_is_exporting_flag" if torch.__version__ >= "2.7" else "_is_compiling_flag"


def is_exporting() -> bool:
    """Whether an exporter is tracing this call.

    Torch 2.6 lacks `torch.compiler.is_exporting`, and the compiler may replace it with a constant.
    """
    return torch.jit.is_tracing() or getattr(torch.compiler, _EXPORT_FLAG)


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


def is_replica(model: nn.Module) -> bool:
    """Whether it is one of `DataParallel`'s copies, which share all attributes but the weights."""
    return getattr(model, "_is_replica", False)
