"""A Hub repository to push to. Every push is one commit of an explicit list of files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, get_session


@dataclass(frozen=True)
class Repository:
    api: huggingface_hub.HfApi
    id: str
    revision: str | None  # to commit to
    parent: str | None  # to read from: the same, or None for the main branch if `revision` is new
    files: list[str]  # in `parent`
    create_pr: bool

    @classmethod
    def open(
        cls,
        repo_id: str,
        *,
        private: bool | None = None,
        token: str | bool | None = None,
        revision: str | None = None,
        create_pr: bool = False,
    ) -> Repository:
        """Create the repository if there is none. One that exists is not changed."""
        if create_pr and revision not in (None, "main"):
            raise ValueError(
                f"A pull request is opened against main, and not against {revision!r}. Drop "
                "revision or create_pr."
            )
        api = huggingface_hub.HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if not create_pr:
            _check_write_access(api, repo_id, token)
        parent = revision
        try:
            info = api.model_info(repo_id, revision=revision)
        except RevisionNotFoundError:
            if revision is None or revision.startswith("refs/"):  # no branch can have that name
                raise
            info, parent = api.model_info(repo_id), None
        if private and not info.private:
            raise ValueError(
                f"The push is meant to be private, but {repo_id} exists and is public. Make it "
                "private in its settings, or push to another repository."
            )
        names = [file.rfilename for file in info.siblings or ()]
        return cls(api, repo_id, revision, parent, names, create_pr)

    def read(self, name: str) -> bytes:
        return Path(self.api.hf_hub_download(self.id, name, revision=self.parent)).read_bytes()

    def commit(
        self, uploads: Mapping[str, Path | bytes], message: str, replaces: Callable[[str], bool]
    ) -> huggingface_hub.CommitInfo:
        """Upload these files, and delete each other one that `replaces` is true of."""
        if self.revision is not None and self.parent is None:
            self.api.create_branch(self.id, branch=self.revision, exist_ok=True)
        stale = [name for name in self.files if name not in uploads and replaces(name)]
        operations: list[huggingface_hub.CommitOperation] = [
            *(huggingface_hub.CommitOperationDelete(name) for name in stale),
            *(huggingface_hub.CommitOperationAdd(*upload) for upload in uploads.items()),
        ]
        return self.api.create_commit(
            self.id,
            operations,
            commit_message=message,
            revision=self.revision,
            create_pr=self.create_pr,
        )


def _check_write_access(api: huggingface_hub.HfApi, repo_id: str, token: str | bool | None) -> None:
    """`create_repo` hides the refusal for a repository that exists and can be read.

    This is the request of `auth_check(write=True)`, which older releases lack.
    """
    url = f"{api.endpoint}/api/models/{repo_id}/auth-check/write"
    response = get_session().get(url, headers=build_hf_headers(token=token))
    if response.status_code in (401, 403):
        raise ValueError(
            f"Your Hub token cannot write to {repo_id}. Log in with one that can (hf auth login), "
            "or push to a repository of your own."
        )


def files_in(stage: Path) -> dict[str, Path]:
    """The files of a folder that was filled for one push, by their paths in the repository."""
    paths = sorted(filter(Path.is_file, stage.rglob("*")))
    return {path.relative_to(stage).as_posix(): path for path in paths}
