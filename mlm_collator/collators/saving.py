"""A collator's methods to save, publish and load. `hub` does the work, and loads at first use."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, ClassVar, cast

from .randomness import Fixed
from .stock import own_class

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo
    from typing_extensions import Self

    from ..hub.settings import Settings


class Saving:
    __slots__ = ()

    # The collator provides these.
    tokenizer: Any
    options_type: ClassVar[type[Any]]

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *, include_code: bool = False
    ) -> None:
        """Write the settings and the tokenizer. A model's files in the folder stay as they are.

        Args:
            save_directory: The folder, which is made if need be.
            include_code: Also write this package's source, so that pip can install the folder.
        """
        from ..hub import transfer

        transfer.save(settings_of(self), self.tokenizer, save_directory, include_code=include_code)

    def push_to_hub(self, repo_id: str, **arguments: Any) -> CommitInfo:
        """Publish the settings, the tokenizer and a card, in one commit.

        Args:
            repo_id: The repository, which is made if need be.
            arguments: `private`, `token`, `revision`, `subfolder`, `commit_message`, `create_pr`
                and `include_code`.
        """
        from ..hub import card, transfer

        facts = card.CardFacts.of(self, own_class(type(self)).__name__)
        return transfer.push(settings_of(self), self.tokenizer, facts, repo_id, **arguments)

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
        from ..hub import transfer

        where = {key: arguments.pop(key) for key in transfer.LOCATION_ARGUMENTS if key in arguments}
        place = transfer.Location.named(pretrained_model_name_or_path, **where)
        settings = transfer.load_settings(place, cls.options_type, _class_names(cls))
        tokenizer = arguments.pop("tokenizer", None)
        if tokenizer is None:
            tokenizer = settings.vocabulary or transfer.load_tokenizer(place, settings)
        options = cls.migrated_options(settings.arguments(arguments), settings.options, tokenizer)
        collator = cast(Any, cls)(tokenizer, **options)
        return collator if settings.fixed_seed is None else collator.fixed(settings.fixed_seed)

    @classmethod
    def migrated_options(
        cls, options: dict[str, Any], saved: Any, tokenizer: Any
    ) -> dict[str, Any]:
        """The `options` that give the masks which a file with the `saved` ones gave in its day."""
        return options


def settings_of(collator: Any) -> Settings:
    """What `mlm_collator.json` holds."""
    from ..hub.settings import Settings

    options = {name: getattr(collator.options, name) for name in collator.option_names()}
    if (weights := options.get("token_weights")) is not None:
        options["token_weights"] = [*weights.items()]  # as pairs: JSON's keys are all text
    randomness = collator.randomness
    return Settings.of(
        _class_names(type(collator)),
        options,
        collator.vocabulary if collator.tokenizer is None else collator.tokenizer,
        fixed_seed=randomness.seed if type(randomness) is Fixed else None,
    )


def _class_names(kind: type) -> list[str]:
    """From this class up to the one of this package that it derives from."""
    return [each.__name__ for each in kind.__mro__ if issubclass(each, own_class(kind))]
