"""Moves a collator to and from a folder or a Hub repository, sparing whatever else is there."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from ..vocabulary import same_vocabulary
from . import card, source
from .repository import Repository, files_in
from .settings import FILE_NAME, Settings, read_settings, save_settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

LOCATION_ARGUMENTS = (
    "subfolder",
    "revision",
    "token",
    "cache_dir",
    "local_files_only",
    "force_download",
)
_MODEL_FILES = ("config.json", "adapter_config.json")
_MAIN_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
TOKENIZER_FILES = (
    *_MAIN_TOKENIZER_FILES,
    *("special_tokens_map.json", "added_tokens.json", "merges.txt", "chat_template.jinja"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model"),
)


@dataclass(frozen=True)
class Location:
    """A folder on disk or in a Hub repository."""

    name: str
    on_disk: bool
    subfolder: str = ""
    download: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def named(
        cls, name: str | os.PathLike[str], subfolder: str | None = None, **download: Any
    ) -> Location:
        is_path = isinstance(name, os.PathLike) or os.path.isabs(name) or name.startswith(".")
        return cls(os.fspath(name), is_path or os.path.isdir(name), subfolder or "", download)

    def file(self, name: str) -> Path | None:
        if self.on_disk:
            path = Path(self.name, self.subfolder, name)
            return path if path.is_file() else None
        try:
            fetch = huggingface_hub.hf_hub_download
            return Path(fetch(self.name, name, subfolder=self.subfolder, **self.download))
        except LocalEntryNotFoundError:  # the Hub was not reached, so nobody knows
            raise
        except EntryNotFoundError:
            return None

    def text(self, name: str) -> str | None:
        path = self.file(name)
        return None if path is None else path.read_bytes().decode(errors="surrogateescape")

    def has_tokenizer(self) -> bool:
        return any(map(self.file, _MAIN_TOKENIZER_FILES))

    def has_foreign_tokenizer(self) -> bool:
        """Whether a tokenizer is here that serves more than an earlier collator."""
        return self.has_tokenizer() and not self.has_only_a_collator()

    def has_only_a_collator(self) -> bool:
        return bool(self.file(FILE_NAME)) and not any(map(self.file, _MODEL_FILES))

    def tokenizer(self) -> Tokenizer:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(
            self.name, subfolder=self.subfolder, trust_remote_code=False, **self.download
        )


def save(
    settings: Settings,
    tokenizer: Tokenizer | None,
    folder: str | os.PathLike[str],
    *,
    include_code: bool,
) -> None:
    place = Location(os.fspath(folder), on_disk=True)
    with TemporaryDirectory() as stage:
        _stage(settings, tokenizer, Path(stage), place, include_code)
        for name, file in files_in(Path(stage)).items():
            target = Path(folder, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


def push(
    settings: Settings,
    tokenizer: Tokenizer | None,
    facts: card.CardFacts,
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    commit_message: str = "Upload the collator",
    create_pr: bool = False,
    include_code: bool = False,
) -> huggingface_hub.CommitInfo:
    """Create the repository, and the branch `revision`, where needed, and make one commit."""
    subfolder = subfolder or ""
    if Path(subfolder).is_absolute() or ".." in Path(subfolder).parts:
        raise ValueError(f"subfolder must lie inside the repository, got {subfolder!r}.")
    repository = Repository.open(
        repo_id, private=private, token=token, revision=revision, create_pr=create_pr
    )
    repo_id = repository.id
    place = Location(repo_id, False, subfolder, {"revision": repository.parent, "token": token})
    with TemporaryDirectory() as stage:
        _stage(settings, tokenizer, Path(stage), place, include_code)
        existing = replace(place, subfolder="").text("README.md")
        readme = card.updated(
            existing, settings.options, facts, repo_id, subfolder, include_code=include_code
        )
        if readme != existing:
            Path(stage, "README.md").write_bytes(readme.encode(errors="surrogateescape"))
        # An earlier collator's tokenizer and code must not mix with the new ones.
        old = set()
        if tokenizer is not None and place.has_only_a_collator():
            old = {Path(subfolder, name).as_posix() for name in TOKENIZER_FILES}
        return repository.commit(
            files_in(Path(stage)),
            commit_message,
            replaces=lambda name: name in old or (include_code and source.is_source(name)),
        )


def _stage(
    settings: Settings,
    tokenizer: Tokenizer | None,
    stage: Path,
    place: Location,
    include_code: bool,
) -> None:
    """Write into `stage` the files that `place` is to get. A refusal thus changes nothing."""
    folder = stage / place.subfolder
    folder.mkdir(parents=True, exist_ok=True)
    save_settings(settings, folder)
    if tokenizer is not None:
        if not place.has_foreign_tokenizer():
            tokenizer.save_pretrained(folder)
        elif not same_vocabulary(place.tokenizer(), tokenizer):
            raise ValueError(
                f"{place.name} holds another tokenizer, which this collator's would replace. "
                "Save the collator to a folder of its own."
            )
    if include_code:
        source.copy_to(stage, existing_project=replace(place, subfolder="").text("pyproject.toml"))


def load_settings(place: Location, schema: type, classes: list[str]) -> Settings:
    path = place.file(FILE_NAME)
    if path is None:
        raise FileNotFoundError(
            f"There is no {FILE_NAME} in {Path(place.name, place.subfolder)}. Name a folder or "
            "repository that save_pretrained, push_to_hub or MLMTrainer wrote."
        )
    return read_settings(path, schema, classes)


def load_tokenizer(place: Location, settings: Settings) -> Tokenizer:
    if not place.has_tokenizer():
        raise FileNotFoundError(f"{place.name} lacks the collator's tokenizer. Pass tokenizer=.")
    tokenizer = place.tokenizer()
    tokenizer.padding_side = settings.padding_side
    return tokenizer
