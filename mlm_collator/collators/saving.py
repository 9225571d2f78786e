"""A collator's methods to save, publish and load. `hub` does the work, and loads at first use."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo
    from typing_extensions import Self


class Saving:
    __slots__ = ()

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *, include_code: bool = False
    ) -> None:
        """Write the settings and the tokenizer. A model's files in the folder stay as they are.

        Args:
            save_directory: The folder, which is made if need be.
            include_code: Also write this package's source, so that pip can install the folder.
        """
        from ..hub.collators import save_collator

        save_collator(self, save_directory, include_code=include_code)

    def push_to_hub(self, repo_id: str, **arguments: Any) -> CommitInfo:
        """Publish the settings, the tokenizer and a card, in one commit.

        Args:
            repo_id: The repository, which is made if need be.
            arguments: `private`, `token`, `revision`, `subfolder`, `commit_message`, `create_pr`
                and `include_code`.
        """
        from ..hub.collators import push_collator

        return push_collator(self, repo_id, **arguments)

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
        from ..hub.collators import load_collator

        return load_collator(cls, pretrained_model_name_or_path, **arguments)

    @classmethod
    def migrated_options(
        cls, options: dict[str, Any], saved: Any, tokenizer: Any
    ) -> dict[str, Any]:
        """The `options` that give the masks which a file with the `saved` ones gave in its day."""
        return options
