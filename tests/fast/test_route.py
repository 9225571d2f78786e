"""The route that a call takes, by the facts."""

from dataclasses import replace

import pytest

from mlm_collator.fast.checks.changes import UserCode
from mlm_collator.fast.route import Facts, Head, Route, Rows, Wanted, choose_route

# A user's training call of a BERT, on a padded batch.
USUAL = Facts(
    Wanted.LOSS_OR_ALL,
    keep_logits=False,
    user_code=UserCode(),
    takes_flat_row=True,
    verified_head=Head.AT_TARGETS,
    takes_chunks=True,
    narrows_flat_row=True,
    narrows_padded_rows=True,
    takes_ready_mask=False,
    takes_no_mask=True,
    returns_tokens=True,
    checks_cover_inputs=True,
    is_packed=False,
    has_targets=True,
    has_idle_padding=True,
    needs_no_mask=False,
    unpadding_pays=True,
    chunks_pay=True,
)
EVERY_SAVING = Route(Rows.FLAT, Head.AT_TARGETS, in_chunks=True, narrows_last_layer=True)
NO_SAVING = Route(Rows.AS_GIVEN)
OWN_LOSS = Head.AT_TARGETS_WITH_OWN_LOSS
KEEP_LOGITS = {"wanted": Wanted.ALL, "keep_logits": True}


def with_rows(rows):
    return replace(EVERY_SAVING, rows=rows)


@pytest.mark.parametrize(
    ("changes", "route"),
    [
        ({}, EVERY_SAVING),
        # What the caller wants
        ({"wanted": Wanted.LOSS}, EVERY_SAVING),
        ({"wanted": Wanted.TARGET_LOGITS}, replace(EVERY_SAVING, in_chunks=False)),
        (KEEP_LOGITS, Route(Rows.FLAT)),
        ({"wanted": Wanted.ALL}, NO_SAVING),
        ({"wanted": Wanted.ALL, "is_packed": True}, Route(Rows.FLAT)),
        # The user's code
        ({"user_code": UserCode(encoder=True)}, Route(Rows.AS_GIVEN, Head.AT_TARGETS, True)),
        ({"user_code": UserCode(head=True)}, NO_SAVING),
        ({"user_code": UserCode(around=True), **KEEP_LOGITS}, NO_SAVING),
        ({"user_code": UserCode(forward=True), "wanted": Wanted.LOSS}, NO_SAVING),
        ({"user_code": UserCode(forward=True), **KEEP_LOGITS}, Route(Rows.FLAT)),
        ({"user_code": UserCode(head=True), "is_packed": True}, Route(Rows.FLAT)),
        ({"user_code": UserCode(True, encoder=True), "is_packed": True}, Route(Rows.DENSE_MASK)),
        # The model
        ({"verified_head": OWN_LOSS}, Route(Rows.FLAT, OWN_LOSS)),
        ({"verified_head": Head.EVERYWHERE}, NO_SAVING),
        ({"verified_head": Head.EVERYWHERE, "returns_tokens": False}, Route(Rows.FLAT)),
        ({"verified_head": Head.EVERYWHERE, "wanted": Wanted.LOSS}, Route(Rows.FLAT)),
        ({"takes_flat_row": False}, with_rows(Rows.AS_GIVEN)),
        ({"takes_flat_row": False, "is_packed": True}, with_rows(Rows.DENSE_MASK)),
        ({"narrows_padded_rows": False}, EVERY_SAVING),
        (
            {"narrows_padded_rows": False, "unpadding_pays": False},
            Route(Rows.AS_GIVEN, Head.AT_TARGETS, in_chunks=True),
        ),
        # The batch
        ({"checks_cover_inputs": False}, NO_SAVING),
        ({"has_targets": False}, NO_SAVING),
        ({"has_idle_padding": False, "needs_no_mask": True}, with_rows(Rows.NO_MASK)),
        ({"unpadding_pays": False}, with_rows(Rows.AS_GIVEN)),
        ({"unpadding_pays": False, "takes_ready_mask": True}, with_rows(Rows.READY_MASK)),
        ({"chunks_pay": False}, replace(EVERY_SAVING, in_chunks=False)),
    ],
)
def test_the_route(changes, route):
    assert choose_route(replace(USUAL, **changes)) == route
