"""Files, saved datasets and Hub datasets -> a corpus with a "text" column, or with input_ids."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
from datasets.exceptions import DatasetGenerationError

from .. import __version__
from ..commands.train.arguments import DataArguments, Job
from . import builtin, files

_TEXT = datasets.Features({"text": datasets.Value("string")})
_VALIDATION_SPLITS = ("validation", "valid", "dev")


class Corpus(NamedTuple):
    """Each part is a `Dataset`, an `IterableDataset` or None."""

    train: Any
    validation: Any


@dataclass(frozen=True)
class Cutter:
    """Cuts a long text into pieces, because tokenizing takes a hundred times a text's size."""

    size: int
    keep_rest: bool

    def __call__(self, texts: Iterable[str]) -> Iterator[str]:
        for text in texts:
            start = 0
            while start < len(text) and (self.keep_rest or not start):
                end = start + self.size
                if end < len(text):
                    end = text.rfind(" ", start + self.size // 2, end) + 1 or end
                yield text[start:end].strip()
                start = end


def is_tokenized(dataset: Any) -> bool:
    return "input_ids" in (dataset.features or ())


def load(job: Job) -> Corpus:
    data = job.data
    cutter = Cutter(max(2**14, 16 * (data.max_seq_length or 0)), not data.truncates_lines)
    if data.dataset_name and not _is_saved(Path(data.dataset_name)):
        corpus = _from_hub(job, cutter)
    elif data.is_builtin:
        corpus = Corpus(datasets.Dataset.from_dict({"text": builtin.paragraphs()}), None)
    else:
        paths = [Path(path) for path in data.train_file or filter(None, [data.dataset_name])]
        train = _from_paths(_split_folders(paths, ("train",)), job, cutter)
        held_out = [folder for path in paths if (folder := _split(path, _VALIDATION_SPLITS))]
        corpus = Corpus(train, None if data.validation_file else _from_paths(held_out, job, cutter))
    if data.validation_file:
        paths = _split_folders(list(map(Path, data.validation_file)), _VALIDATION_SPLITS)
        corpus = corpus._replace(validation=_from_paths(paths, job, cutter))
    return corpus


def _has_splits(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file()


def _is_saved(path: Path) -> bool:
    return _has_splits(path) or files.is_saved_dataset(path)


def _split(path: Path, names: tuple[str, ...]) -> Path | None:
    """In a saved `DatasetDict`, the folder of the first of these splits that it has."""
    folders = (path / name for name in names if _has_splits(path))
    return next(filter(Path.is_dir, folders), None)


def _split_folders(paths: list[Path], names: tuple[str, ...]) -> list[Path]:
    """Replace each saved `DatasetDict` by one of its splits."""
    for path in filter(_has_splits, paths):
        if _split(path, names) is None:
            raise ValueError(f"{path} has no {names[0]} split. Name the folder of one that it has.")
    return [_split(path, names) or path for path in paths]


def _from_paths(paths: list[Path], job: Job, cutter: Cutter) -> Any:
    if not paths:
        return None
    found, reading = files.find(paths), job.data.reading()
    saved = [datasets.load_from_disk(path).with_format(None) for path in found if path.is_dir()]
    if len(saved) == len(found) and all(map(is_tokenized, saved)):
        rows = datasets.concatenate_datasets(saved)
        return rows.to_iterable_dataset() if job.data.streaming else rows
    if next(files.texts(found, reading), None) is None:
        raise ValueError(f"There is no text in {', '.join(map(str, paths))}. Check the path.")

    arguments = {"paths": [path.resolve() for path in found], "reading": reading, "cutter": cutter}
    if job.data.streaming:
        return datasets.IterableDataset.from_generator(_rows, _TEXT, arguments)
    # The cache's key is a hash of the arguments, so these make an edited file a new dataset.
    parts = [
        part for path in found for part in (sorted(path.iterdir()) if path.is_dir() else [path])
    ]
    stamps = tuple((part.stat().st_size, part.stat().st_mtime_ns) for part in parts)
    try:
        return datasets.Dataset.from_generator(
            _rows, _TEXT, job.model.cache_dir, gen_kwargs=arguments | {"key": (__version__, stamps)}
        )
    except DatasetGenerationError as error:
        raise error.__cause__ or error from None


def _rows(
    paths: list[Path], reading: files.Reading, cutter: Cutter, key: object = None
) -> Iterator[dict[str, str]]:
    return ({"text": piece} for piece in cutter(files.texts(paths, reading)))


def _from_hub(job: Job, cutter: Cutter) -> Corpus:
    data = job.data
    splits = datasets.load_dataset(
        data.dataset_name,
        data.dataset_config_name,
        streaming=data.streaming,
        cache_dir=job.model.cache_dir,
        token=job.model.token,
    )
    validation = next((splits[name] for name in _VALIDATION_SPLITS if name in splits), None)
    if "train" not in splits and (validation is None or job.do_train):
        raise ValueError(f"{data.dataset_name} has no train split, only {list(splits)}.")
    parts = (splits.get("train"), validation)
    return Corpus(*(part if part is None else _tidied(part, data, cutter) for part in parts))


def _tidied(dataset: Any, data: DataArguments, cutter: Cutter) -> Any:
    if dataset.features is None:  # a stream that learns its columns from its first rows
        dataset = dataset._resolve_features()
    if is_tokenized(dataset):
        return dataset
    column = files.column_of(data.dataset_name, dataset.features, data.reading())
    tidy = partial(_tidy, column=column, cutter=cutter)
    return dataset.map(tidy, batched=True, remove_columns=list(dataset.features), features=_TEXT)


def _tidy(batch: dict[str, list[Any]], column: str, cutter: Cutter) -> dict[str, list[str]]:
    return {"text": list(cutter(files.tidy(batch[column])))}
