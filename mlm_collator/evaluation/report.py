"""What `compare` and `evaluate_task` return: each model's result, and each against the first."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Protocol, TypeVar


class _HasVerdict(Protocol):
    @property
    def verdict(self) -> str: ...


Result = TypeVar("Result")
Change = TypeVar("Change", bound=_HasVerdict)


@dataclass(frozen=True, repr=False, eq=False)
class Report(Mapping[str, Result], Generic[Result, Change]):
    results: dict[str, Result]  # by the model's name

    def __getitem__(self, name: str) -> Result:
        return self.results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    @abstractmethod
    def difference(self, first: str, second: str) -> Change:
        """The second model minus the first."""

    @cached_property
    def differences(self) -> dict[str, Change]:
        """Each later model against the first."""
        first, *others = self
        return {name: self.difference(first, name) for name in others}

    @property
    def verdict(self) -> str:
        return "\n".join(difference.verdict for difference in self.differences.values())
