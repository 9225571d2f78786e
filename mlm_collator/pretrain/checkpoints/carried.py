"""The parts of a starting model that training has no use for. Every save gets them back.

A masked-LM class drops the weights that it lacks, such as a pooler or a classifier, and
transformers knows nothing of the files that make a model a sentence encoder.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...models.loading import find_file, other_names, stored_weights
from .files import ADAPTER, CARRIED, MODULES, SENTENCE_FILES, SENTENCE_SETTINGS, WEIGHTS, find
from .record import step_of

_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Carried:
    weights: dict[str, Tensor] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    architectures: tuple[str, ...] = ()  # by which other libraries tell what a model is for

    @classmethod
    def read(cls, name: str, model: Any, **hub: Any) -> Carried:
        """What the checkpoint `name` holds beyond `model`, which was loaded from it."""
        shards_only = Path(name, CARRIED).exists()
        stored = load_file(Path(name, CARRIED)) if shards_only else stored_weights(name, **hub)
        prefix = f"{model.base_model_prefix}."
        own = model.state_dict().keys()
        lacks_prefix = not any(key.startswith(prefix) for key in stored)
        is_encoder_alone = lacks_prefix and any(prefix + key in own for key in stored)
        if is_encoder_alone and model.base_model is not model:
            stored = {key if key in own else prefix + key: stored[key] for key in stored}
        weights = {k: v.clone().contiguous() for k, v in stored.items() if _modern(k) not in own}
        return cls(weights, _sentence_files(name, hub), tuple(model.config.architectures or ()))

    def for_length(self, length: int) -> Carried:
        """For a model whose positions were extended. Old checkpoints hold a list of them."""
        weights = {k: v for k, v in self.weights.items() if not k.endswith("position_ids")}
        files = dict(self.files)
        if SENTENCE_SETTINGS in files:
            settings = json.loads(files[SENTENCE_SETTINGS]) | {"max_seq_length": length}
            files[SENTENCE_SETTINGS] = json.dumps(settings, indent=2).encode()
        return replace(self, weights=weights, files=files)

    def add_to(self, folder: Path) -> None:
        """Complete a saved model or checkpoint. An adapter needs nothing, as its base has it."""
        if not (config := folder / "config.json").exists():
            return
        for name, content in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        settings = json.loads(config.read_bytes())
        names = [*dict.fromkeys([*self.architectures, *(settings.get("architectures") or ())])]
        if self.architectures and names != settings.get("architectures"):
            config.write_text(json.dumps(settings | {"architectures": names}, indent=2) + "\n")
        if self.weights and find(folder, WEIGHTS):
            self._add_weights(folder)
        elif self.weights:  # FSDP's shards have no place for them
            save_file(self.weights, folder / CARRIED)

    def _add_weights(self, folder: Path) -> None:
        saved = stored_weights(str(folder))
        # transformers 5 renames some weights as it loads them, and saves them as they were.
        names = set(map(_modern, saved))
        added = {key: weight for key, weight in self.weights.items() if _modern(key) not in names}
        for key in saved:  # the head, under its publisher's names, is the trained one
            added |= {other: saved[key].clone() for other in other_names(key) if other in added}
        paths = find(folder, WEIGHTS)
        last = [path for path in paths if path.suffix != ".json"][-1]
        for path in (path for path in paths if path.suffix == ".json"):
            index = json.loads(path.read_bytes())
            saved = {k: v for k, v in saved.items() if index["weight_map"][k] == last.name}
            index["weight_map"] |= dict.fromkeys(added, last.name)
            path.write_text(json.dumps(index, indent=2))
        if last.suffix == ".bin":
            torch.save(saved | added, folder / CARRIED)
        else:
            save_file(saved | added, folder / CARRIED, {"format": "pt"})
        del saved  # which maps the file
        (folder / CARRIED).replace(last)


def _modern(key: str) -> str:
    key = key.replace("LayerNorm.gamma", "LayerNorm.weight")
    return key.replace("LayerNorm.beta", "LayerNorm.bias")


def _sentence_files(name: str, hub: dict[str, Any]) -> dict[str, bytes]:
    """sentence-transformers' settings, and the folders of its modules, such as 1_Pooling."""
    if (modules := find_file(name, MODULES, **hub)) is None:
        return {}
    names = list(SENTENCE_FILES)
    for folder in filter(None, (each["path"] for each in json.loads(modules.read_bytes()))):
        if not re.fullmatch(r"\w[\w-]*", folder) or folder == ADAPTER or step_of(Path(folder)):
            raise ValueError(f"{modules} names {folder!r:.60}. Expected a name such as 1_Pooling.")
        names += [f"{folder}/{file}" for file in _MODULE_FILES]
    return {each: path.read_bytes() for each in names if (path := find_file(name, each, **hub))}
