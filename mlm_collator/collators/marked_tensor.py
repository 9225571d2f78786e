"""A tensor with a mark that follows its values, for as long as they are only moved or blanked.

A tensor into which the user writes other values is theirs, and loses the mark.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..columns import IGNORE_INDEX

# The result of these holds values of their first argument, and no others.
_MOVES = frozenset(
    """
    to cpu cuda pin_memory share_memory clone detach data contiguous requires_grad
    long int short bool float double half bfloat16 type type_as
    view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze unfold as_strided
    expand expand_as broadcast_to repeat repeat_interleave tile atleast_1d atleast_2d atleast_3d
    t T mT transpose swapaxes swapdims permute movedim moveaxis roll flip fliplr flipud diagonal
    getitem select narrow narrow_copy index_select masked_select gather take take_along_dim
    chunk split split_with_sizes tensor_split hsplit vsplit unbind
    cat concat concatenate stack hstack vstack row_stack column_stack
    """.split()  # noqa: SIM905
)
# The result of these also holds a value that the caller gives.
_FILLS = frozenset(
    """
    setitem where pad pad_sequence fill masked_fill index_fill
    copy index_copy index_put scatter masked_scatter
    """.split()  # noqa: SIM905
)
_MULTIPLICATIONS = frozenset({"mul", "rmul", "imul", "multiply", "and", "iand"})
_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__"
    for name in "add sub mul floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
)


@dataclass
class Mark:
    """Tensors that share memory share one, so that a write through any of them reaches all."""

    pad: int = IGNORE_INDEX  # this and -100 are the blanks
    holds: bool = True


@dataclass(frozen=True)
class Operation:
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, func: Callable[..., Any], args: Any, kwargs: dict[str, Any] | None) -> Operation:
        """With its first argument by position, also where the caller has named it."""
        args, named = tuple(args), dict(kwargs or {})
        first = next((name for name in ("condition", "input", "tensors") if name in named), None)
        if not args and first is not None:
            args = (named.pop(first),)
        return cls(func, args, named)

    @property
    def full_name(self) -> str:
        name = getattr(self.func, "__name__", "")
        if name == "__get__":  # a property, such as `T`
            return self.func.__self__.__name__  # type: ignore[attr-defined]
        return name

    @property
    def name(self) -> str:
        """The same for `eq`, `eq_` and `__eq__`."""
        return self.full_name.strip("_")

    @property
    def is_in_place(self) -> bool:
        name = self.full_name
        if name.endswith("__"):
            return name == "__setitem__" or name in _IN_PLACE_OPERATORS
        return name.endswith("_")

    @property
    def only_moves(self) -> bool:
        return self.name in _MOVES

    def run(self) -> Any:
        """As on plain tensors."""
        return Tensor.__torch_function__(self.func, (), self.args, self.kwargs)

    def with_arguments(self, change: Callable[[Any], Any]) -> Operation:
        kwargs = {name: change(value) for name, value in self.kwargs.items()}
        return Operation(self.func, tuple(map(change, self.args)), kwargs)


class MarkedTensor(Tensor):
    """Torch hands each operation on a marked tensor to `apply`."""

    mark: Mark

    @classmethod
    def of(cls, tensor: Tensor, mark: Mark) -> Tensor:
        marked = tensor.as_subclass(cls)
        marked.mark = mark
        return marked

    @classmethod
    def is_on(cls, value: object) -> bool:
        return isinstance(value, cls) and value.mark.holds

    @classmethod
    def apply(cls, operation: Operation) -> Any:
        return operation.run()

    @classmethod
    @compat.uncompiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operation = Operation.of(func, args, kwargs)
        source = next(
            filter(cls.is_on, _flattened([*operation.args, *operation.kwargs.values()])), None
        )
        if source is None:
            return operation.run()

        follows = cls.follows(operation, source.mark)  # before a write changes what there is to see
        result = cls.apply(operation)
        if operation.is_in_place:
            cls._after_write(operation.args[0], source.mark, follows=follows)
            return result
        return cls._pass_on(source, result) if follows else result

    @classmethod
    def follows(cls, operation: Operation, mark: Mark) -> bool:
        """Whether the result holds nothing but marked values and blanks."""
        if not operation.args:
            return False
        if operation.only_moves:
            return any(map(cls.is_on, _flattened(operation.args[:1])))
        if operation.name in _FILLS:
            operands = _operands_of_fill(operation)
            others = [each for each in operands if not cls.is_on(each)]
            return len(others) < len(operands) and cls.are_blanks(others, mark)
        if operation.name in _MULTIPLICATIONS:  # by a mask, which leaves zeros
            factors = [each for each in operation.args if not cls.is_on(each)]
            is_mask = len(factors) == 1 and _holds_only(factors[0], 0, 1)
            return is_mask and cls.are_blanks([0], mark)
        return False

    @classmethod
    def are_blanks(cls, values: list[Any], mark: Mark) -> bool:
        return all(_holds_only(each, mark.pad, IGNORE_INDEX) for each in values)

    @classmethod
    def can_mark(cls, result: Tensor) -> bool:
        return result.ndim > 0 and result.dtype != torch.bool

    @classmethod
    def _after_write(cls, written: Any, mark: Mark, *, follows: bool) -> None:
        if isinstance(written, cls) and not follows:
            written.mark.holds = False
        elif type(written) is Tensor and follows:  # marked values were copied into a blank tensor
            written.__class__ = cls
            vars(written)["mark"] = replace(mark)

    @classmethod
    def _pass_on(cls, source: MarkedTensor, result: Any) -> Any:
        if isinstance(result, tuple | list):
            return type(result)(cls._pass_on(source, part) for part in result)
        if type(result) is not Tensor or not cls.can_mark(result):
            return result
        is_alias = _share_memory(plain(source), result)
        return cls.of(result, source.mark if is_alias else replace(source.mark))

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()


def plain(value: Any) -> Any:
    """A marked tensor as a plain one with the same values. Anything else stays as it is."""
    return value.as_subclass(Tensor) if isinstance(value, MarkedTensor) else value


def _operands_of_fill(operation: Operation) -> list[Any]:
    """What the result's values come from."""
    args, kwargs = operation.args, operation.kwargs
    if operation.name == "copy":  # which leaves nothing of its first argument
        return [kwargs["other"] if "other" in kwargs else args[1]]
    if operation.name == "pad":
        return [args[0], kwargs.get("value") or 0] if kwargs["mode"] == "constant" else [args[0]]
    if operation.name == "pad_sequence":
        return [*args[0], args[2]]
    if operation.func is torch.where:
        return [*args[1:], *kwargs.values()]
    named = [
        kwargs[name] for name in ("value", "values", "other", "src", "source") if name in kwargs
    ]
    return [args[0], named[0] if named else args[-1]]


def _holds_only(values: Any, one: int, other: int) -> bool:
    values = torch.as_tensor(plain(values))
    return bool(((values == one) | (values == other)).all())


def _share_memory(one: Tensor, other: Tensor) -> bool:
    if compat.in_func_transform():  # whose tensors have no memory of their own
        return False
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _flattened(values: Any) -> Iterator[Any]:
    for each in values:
        if isinstance(each, tuple | list):
            yield from each
        else:
            yield each
