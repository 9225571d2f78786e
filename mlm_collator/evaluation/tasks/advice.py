"""One refusal that has all the options which a task's files need, ready to paste."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")
Options = dict[str, Any]


class NeedsOptions(ValueError):
    """The files could be read with these options, which only the user can vouch for."""

    def __init__(self, finding: str, **options: Any) -> None:
        super().__init__(finding)
        self.finding, self.options = finding, options

    def __str__(self) -> str:
        return self.spelled(as_flags)

    def spelled(self, spell: Callable[[Options], str]) -> str:
        return f"{self.finding} If this is what you mean, add: {spell(self.options)}"


def with_all_advice(read: Callable[..., Result], options: Options) -> Result:
    """Call `read`. If it needs an option, try that, to learn which others it then needs."""
    findings: list[str] = []
    advised: Options = {}
    while True:
        try:
            result = read(**options | advised)
        except NeedsOptions as need:
            if need.options.keys() <= advised.keys():
                break
            findings.append(need.finding)
            advised |= need.options
        except ValueError as error:
            if not advised:
                raise
            findings.append(str(error))
            break
        else:
            if not advised:
                return result
            break
    raise NeedsOptions(" ".join(findings), **advised)


def as_flags(options: Options) -> str:
    words: list[str] = []
    for name, value in options.items():
        values = value if isinstance(value, list) else [value]
        words += ["--no_quotes"] if name == "quotes" else [f"--{name}", *values]
    return shlex.join(words)


def as_arguments(options: Options) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


def as_task_options(options: Options) -> str:
    def spelled(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(value)
        return value if isinstance(value, str) else json.dumps(value)

    return shlex.join(["--task_options", *(f"{k}={spelled(v)}" for k, v in options.items())])


@contextmanager
def advising(spell: Callable[[Options], str]) -> Iterator[None]:
    """Errors name their remedies as flags of `mlm-collator task`. Other callers spell them anew."""
    try:
        yield
    except NeedsOptions as need:
        raise ValueError(need.spelled(spell)) from None
    except ValueError as error:
        if " --" not in str(error):
            raise
        example = spell({"label_column": "NAME"})
        raise ValueError(f"{error} Here, write a flag as in {example}.") from None
