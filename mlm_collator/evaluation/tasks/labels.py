"""A task's kind, which is declared or read off its labels, and one spelling for each label."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from enum import Enum

from ...corpus.readers.records import is_number
from ...corpus.readers.tags import Tag, mark_entities, parse
from .advice import NeedsOptions

DECLARED = ("accuracy", "spearman", "entity_f1")

_MOST_CLASSES = 20  # whole numbers, unless they count up with no gap
_MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?")
_FULL_STOP = re.compile(r"(?<=\w)\.$")  # after a word, as punctuation may itself be a class
_WITH_COMMA = re.compile(r"[-+]?\d+,\d+")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

Spelling = dict[str, str]  # each label as it was written -> as it is meant


class Kind(Enum):
    CLASSES = "classes"
    NUMBERS = "numbers"
    TAGS = "tags"
    ENTITIES = "entities"


def of_words(counts: Counter[str], metric: str | None) -> tuple[Kind, Spelling]:
    """Given how many words have each tag."""
    if metric == "spearman":
        raise ValueError("Tags are scored by --metric accuracy or entity_f1, and not by spearman.")
    if metric != "accuracy" and mark_entities(counts):
        return Kind.ENTITIES, {tag: str(parse(tag)) for tag in counts}

    ((commonest, words),) = counts.most_common(1)
    # Numbers do not tell where an entity begins, unless there is only one for all of its words.
    are_codes = all(map(is_number, counts)) and len(counts) > 2
    if metric is None and len(counts) > 1 and 3 * words >= 2 * counts.total():
        stranger = next((tag for tag in counts if parse(tag) is None), commonest)
        raise NeedsOptions(
            f"The tag {commonest!r} covers {words / counts.total():.0%} of the words, so always "
            f"guessing it has a high accuracy, and {stranger!r} is no entity tag such as B-PER.",
            metric="accuracy" if are_codes else "entity_f1",
        )
    if metric != "entity_f1":
        return Kind.TAGS, {tag: tag for tag in counts}
    if are_codes:
        raise ValueError(
            "The tags are numbers, which do not tell where an entity begins. Write them as names "
            "such as B-PER, or pass --metric accuracy."
        )
    spelling = {tag: str(parse(tag) or Tag("I", tag.upper())) for tag in counts}
    return Kind.ENTITIES, spelling if "O" in spelling.values() else spelling | {commonest: "O"}


def of_texts(
    counts: Counter[str], metric: str | None, *, has_semicolons: bool
) -> tuple[Kind, Spelling]:
    """Given how many texts have each label. A table with semicolons writes 4.25 as 4,25."""
    if metric == "entity_f1":
        raise ValueError("--metric entity_f1 needs a list of tokens, and a tag for each.")
    spelling = _usual_spelling(counts)
    with_comma = list(filter(_WITH_COMMA.fullmatch, counts))
    numbers = {*filter(is_number, counts), *with_comma}
    if metric == "accuracy":
        return Kind.CLASSES, spelling

    are_numbers = metric == "spearman" or 2 * len(numbers) >= len(counts)
    for label in counts:
        if label.lower() in _MISSING or (are_numbers and label not in numbers):
            cause = "is no number, as most labels are" if are_numbers else "seems to be no label"
            finding = (
                f"{label!r:.40}, of {counts[label]:,} example(s), {cause}. Drop or correct it."
            )
            if metric or len(counts) > _MOST_CLASSES >= len(counts) - len(numbers):
                raise ValueError(finding)
            raise NeedsOptions(f"{finding} Or else it is a class.", metric="accuracy")
    if not are_numbers:
        return Kind.CLASSES, spelling

    if with_comma:
        _check_commas(with_comma, len(numbers), is_declared=has_semicolons or bool(metric))
    values = {label: float(label.replace(",", ".")) for label in counts}
    distinct = set(values.values())
    if metric or not all(map(float.is_integer, distinct)):
        return Kind.NUMBERS, {label: repr(value) for label, value in values.items()}
    counts_up = min(distinct) in (0, 1) and max(distinct) - min(distinct) + 1 == len(distinct)
    if len(distinct) > _MOST_CLASSES and not counts_up:
        raise NeedsOptions(
            f"The labels are {len(distinct):,} whole numbers from {min(distinct):.0f} to "
            f"{max(distinct):.0f}, which may be scores, or else classes for --metric accuracy.",
            metric="spearman",
        )
    return Kind.CLASSES, spelling | {label: f"{values[label]:.0f}" for label in with_comma}


def _usual_spelling(counts: Counter[str]) -> Spelling:
    """Labels that differ only in letter case, Unicode form or a full stop take the commonest."""

    def plain(label: str) -> str:
        return _FULL_STOP.sub("", unicodedata.normalize("NFKC", label).casefold())

    usual = {plain(label): label for label, _ in reversed(counts.most_common())}
    return {label: usual[plain(label)] for label in counts}


def _check_commas(with_comma: list[str], numbers: int, *, is_declared: bool) -> None:
    if len(with_comma) < numbers and all(map(_THOUSANDS.fullmatch, with_comma)):
        raise ValueError(
            f"The comma in the label {with_comma[0]!r} may mark thousands or decimals. Write the "
            "labels without commas."
        )
    if not is_declared:
        raise NeedsOptions(
            f"The label {with_comma[0]!r} may be a number with a decimal comma. If it is a list, "
            "give each text one label.",
            metric="spearman",
        )
