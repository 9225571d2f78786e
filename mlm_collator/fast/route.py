"""The choice of a call's route, as a function of facts about the call and the model.

A saving is taken only if a check has verified it on the model as it is now, and if no code of the
user's could notice it. docs/fast_model.md has the same rules as tables.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from .checks.changes import UserCode


class Wanted(Enum):
    """Which outputs the caller reads."""

    ALL = auto()
    LOSS_OR_ALL = auto()  # a user's training call: the logits may be missing, but never wrong
    LOSS = auto()
    TARGET_LOGITS = auto()


class Rows(Enum):
    """What the encoder gets."""

    AS_GIVEN = auto()
    FLAT = auto()  # one row of real tokens
    DENSE_MASK = auto()  # the packed rows, with a mask that keeps their sequences apart
    # Given a mask of ones and zeros, transformers waits for the device. These two spare that.
    NO_MASK = auto()  # as there is no padding
    READY_MASK = auto()  # the padded rows, with the mask that transformers would have built


class Head(Enum):
    """Where the masked-LM head runs, and who computes the loss."""

    EVERYWHERE = auto()
    AT_TARGETS = auto()  # and we compute the loss
    AT_TARGETS_WITH_OWN_LOSS = auto()  # the model does, as it has a second head


@dataclass(frozen=True)
class Facts:
    wanted: Wanted
    keep_logits: bool  # by which the user promises to read no output at the padding
    user_code: UserCode

    # What the checks have verified on this model
    takes_flat_row: bool
    verified_head: Head
    takes_chunks: bool
    narrows_flat_row: bool  # its last layer can work on the targets alone
    narrows_padded_rows: bool
    takes_ready_mask: bool
    takes_no_mask: bool
    returns_tokens: bool  # some output has a value for each position
    checks_cover_inputs: bool  # the call has no input of a kind that they did not try

    # The batch
    is_packed: bool
    has_targets: bool  # labels that the verified head can take
    has_idle_padding: bool  # there is padding, and neither the model nor a target needs it
    needs_no_mask: bool  # there is neither padding nor `position_ids`
    unpadding_pays: bool
    chunks_pay: bool


@dataclass(frozen=True)
class Route:
    rows: Rows
    head: Head = Head.EVERYWHERE
    in_chunks: bool = False
    narrows_last_layer: bool = False


def choose_route(facts: Facts) -> Route:
    head = _head(facts)
    rows = _rows(facts, head)
    if head is not Head.AT_TARGETS:
        return Route(rows, head)
    wants_logits = facts.wanted is Wanted.TARGET_LOGITS
    can_narrow = facts.narrows_flat_row if rows is Rows.FLAT else facts.narrows_padded_rows
    return Route(
        rows,
        head,
        in_chunks=facts.takes_chunks and facts.chunks_pay and not wants_logits,
        narrows_last_layer=can_narrow and not facts.user_code.encoder,
    )


def can_flatten(facts: Facts) -> bool:
    return facts.takes_flat_row and not facts.user_code.encoder


def _head(facts: Facts) -> Head:
    if facts.wanted is Wanted.ALL or facts.user_code.sees_logits:
        return Head.EVERYWHERE
    if not (facts.checks_cover_inputs and facts.has_targets):
        return Head.EVERYWHERE
    return facts.verified_head


def _rows(facts: Facts, head: Head) -> Rows:
    if facts.is_packed:
        return Rows.FLAT if can_flatten(facts) else Rows.DENSE_MASK
    if facts.user_code.encoder:
        return Rows.AS_GIVEN

    may_skip_padding = facts.has_idle_padding and _padding_outputs_unused(facts, head)
    if may_skip_padding and facts.takes_flat_row and facts.unpadding_pays:
        return Rows.FLAT
    if may_skip_padding and facts.takes_ready_mask:
        return Rows.READY_MASK
    if facts.needs_no_mask and facts.takes_no_mask and not any(facts.user_code):
        return Rows.NO_MASK
    return Rows.AS_GIVEN


def _padding_outputs_unused(facts: Facts, head: Head) -> bool:
    """Whether nobody could read an output at the padding: a hook, the model or the caller."""
    if facts.user_code.sees_padding or not facts.checks_cover_inputs:
        return False
    if facts.keep_logits:
        return True
    if facts.user_code.forward:
        return False
    caller_gets_none = head is not Head.EVERYWHERE or not facts.returns_tokens
    return caller_gets_none or facts.wanted in (Wanted.LOSS, Wanted.TARGET_LOGITS)
