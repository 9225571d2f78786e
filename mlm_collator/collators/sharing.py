"""A collator's methods for saving, publishing and loading it. `hub` does the work."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import hub
from .base import Collator, family_of
from .steps import Fixed

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo
    from typing_extensions import Self

_ROWS, _LENGTH = 2000, 128  # of the sample on which a card's rates are measured


class SharableCollator(Collator):
    def settings(self) -> hub.Settings:
        """What `mlm_collator.json` holds."""
        options = {name: getattr(self.options, name) for name in self.option_names()}
        if (weights := options.get("token_weights")) is not None:
            options["token_weights"] = [*weights.items()]  # as pairs: JSON's keys are all text
        return hub.Settings.of(
            self._lineage_names(),
            options,
            self.vocabulary if self.tokenizer is None else self.tokenizer,
            fixed_seed=self.randomness.seed if type(self.randomness) is Fixed else None,
        )

    @classmethod
    def _lineage_names(cls) -> list[str]:
        """From this class up to the one of this package that it derives from."""
        return [each.__name__ for each in cls.__mro__ if issubclass(each, family_of(cls))]

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *, include_code: bool = False
    ) -> None:
        """Write the settings and the tokenizer. A model's files in the folder stay as they are.

        Args:
            save_directory: The folder, which is made if need be.
            include_code: Also write this package's source, so that pip can install the folder.
        """
        hub.save(self.settings(), self.tokenizer, save_directory, include_code=include_code)

    def push_to_hub(self, repo_id: str, **arguments: Any) -> CommitInfo:
        """Publish the settings, the tokenizer and a card, in one commit.

        Args:
            repo_id: The repository, which is made if need be.
            arguments: `private`, `token`, `revision`, `subfolder`, `commit_message`, `create_pr`
                and `include_code`.
        """
        facts = hub.Facts(
            family_of(type(self)).__name__, self.vocabulary.size, self._delivered_rates()
        )
        return hub.push(self.settings(), self.tokenizer, facts, repo_id, **arguments)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], **arguments: Any
    ) -> Self:
        """Load a collator, running none of the code that lies beside it.

        Args:
            pretrained_model_name_or_path: A folder or a Hub repository.
            arguments: `revision`, `subfolder`, `token`, `cache_dir`, `local_files_only` and
                `force_download`. Any argument of the constructor overrides what was saved.
        """
        where = {key: arguments.pop(key) for key in hub.PLACE_ARGUMENTS if key in arguments}
        place = hub.Place.named(pretrained_model_name_or_path, **where)
        settings = hub.load_settings(place, cls.options_type, cls._lineage_names())
        tokenizer = arguments.pop("tokenizer", None)
        if tokenizer is None:
            tokenizer = settings.vocabulary or hub.load_tokenizer(place, settings)
        collator = cls(tokenizer, **settings.arguments(arguments))  # type: ignore[call-arg]
        return collator if settings.fixed_seed is None else collator.fixed(settings.fixed_seed)

    def _delivered_rates(self) -> tuple[str, str] | None:
        """How they were measured, and their table."""
        from ..inspection.auditing import audit

        ordinary = np.flatnonzero(self.plan.maskable)
        if not self.options.mlm or not len(ordinary):
            return None
        rows = np.random.default_rng(0).choice(ordinary, (_ROWS, _LENGTH)).tolist()
        places = list(range(_LENGTH))
        layout = {"word_ids": places} | ({"position_ids": places} if self.options.packed else {})
        method = f"Measured on {_ROWS:,} sequences of {_LENGTH} random tokens, each token a word."
        return method, str(audit(self.fixed(), [{"input_ids": row, **layout} for row in rows]))
