"""A job's sources, split and rows, prepared at most once on each machine."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from ...corpus import sources, stream
from ...corpus.cache import Cache, digest, glimpse
from ...corpus.chunking import Passages, RowFormat
from ...corpus.copies.sketch import Sketch
from ...corpus.prepare import Preparation
from ...corpus.readers.files import Ignore, ending_of
from ...corpus.selection import Corpus, RowSelection
from ...corpus.sources import Source, Sources
from ...corpus.split import (
    NO_SPLIT,
    Kept,
    KeySplit,
    Split,
    by_hash,
    by_stretches,
    by_validation,
)
from ...corpus.survey import READ_AHEAD, survey
from ...models.loading import own_tokenizer
from ...vocabulary import Vocabulary
from ...workers import cores
from .. import distributed
from ..arguments import Job
from ..checkpoints import files
from ..checkpoints.held_out import History
from ..checkpoints.record import CORPUS, VALIDATION, split_name

_MOST_DIGESTED = 2**30  # bytes. A larger stream is known only by its files' sizes and openings.


@dataclass(frozen=True)
class Data:
    """A job's sources, and what follows from them: their digests, the split and the rows."""

    job: Job
    sources: Sources
    identities: list[str]  # of the training sources' content
    cache: Cache
    resumed: History | None = None  # the checkpoint's, whose held-out texts stay held out
    left_out: str | None = None  # a digest of the texts that `without` took out of the sources

    @classmethod
    def load(cls, job: Job) -> Data:
        is_first = job.training.local_process_index == 0
        cache = Cache.at(job.model.cache_dir, refresh=job.data.overwrite_cache and is_first)

        def identity(source: Source) -> str:
            return (
                glimpse(source) if is_too_large_to_digest(source, job) else cache.identity(source)
            )

        def load() -> Data:
            is_output = files.output_filter()
            found = _sources(job, ignore=lambda file: is_output(file) or cache.holds(file))
            return cls(job, found, list(map(identity, found.train)), cache)

        data = distributed.run_first_on(is_first, load)
        if len(set(distributed.gather(data.identity))) > 1:
            raise ValueError("The corpus differs between the machines. Copy it to each again.")
        return data

    def without(self, unwanted: frozenset[int], identity: str) -> Data:
        """Less the copies of some texts. The corpus keeps its identity."""
        train = [source.without(unwanted, identity) for source in self.sources.train]
        return replace(self, sources=self.sources._replace(train=train), left_out=identity)

    def with_untestable_past(self) -> Data:
        """For a resumed run that may have trained on any text, so that none is scored."""
        trained = [*self.history.trained, Sketch.of_nothing_known(held_out="")]
        return replace(self, resumed=self.history._replace(trained=trained))

    @property
    def training_text_key(self) -> object:
        """All that decides the text which a new tokenizer learns from."""
        weights = self.job.data.file_weights
        return self.identities, self.left_out, self.split.identity, self.passages, weights

    @property
    def identity(self) -> str:
        return digest(self.identities)

    @property
    def _validation_identity(self) -> str:
        return digest(list(map(self.cache.identity, self.sources.validation)))

    @cached_property
    def contents(self) -> dict[str, str]:
        """A digest of the corpus, the validation data and each local file that a flag names."""

        def read() -> dict[str, str]:
            named = {flag: self.cache.content(p) for flag, p in files.inputs(self.job).items()}
            return {CORPUS: self.identity, VALIDATION: self._validation_identity} | named

        return distributed.run_on(self.job.training.process_index == 0, read)[0]

    @property
    def paths(self) -> list[Path]:
        return [path for part in self.sources for source in part for path in source.paths]

    @property
    def passages(self) -> Passages:
        return Passages.for_rows(self.job.data.row_kind, self.job.data.max_seq_length or 0)

    @cached_property
    def split(self) -> Split:
        return distributed.run_first_on(self.job.training.local_process_index == 0, self._split)

    def _split(self) -> Split:
        flags, (train, validation), percentage = self.job.data, self.sources, self._percentage
        if self._first_rows is not None:
            return NO_SPLIT
        if flags.evaluates_on_training_text:
            warnings.warn(
                "--validation_file names the training files, so the scores are of text that the "
                "model trains on. The run has no held-out score.",
                stacklevel=2,
            )
            return NO_SPLIT
        if validation and train:
            return by_validation(self.sources, self.passages, self.cache)
        if not percentage:
            return NO_SPLIT
        earlier = self.history.split
        if earlier is not None and self.resumed:
            return earlier
        if isinstance(earlier, KeySplit):
            read = sources.thinned(train, None, READ_AHEAD) if flags.streaming else train
            kept = Kept(earlier, self.history.percentage)
            return by_stretches(read, self.passages, percentage, self.cache, kept)
        if earlier is not None and by_hash(train, self.passages, earlier.percentage) == earlier:
            return earlier
        if flags.streaming:
            return by_hash(train, self.passages, percentage)
        return by_stretches(train, self.passages, percentage, self.cache)

    @cached_property
    def history(self) -> History:
        """That of the checkpoint, or of a starting model of ours."""
        start = self.job.model.model_name_or_path
        return self.resumed or (History.read(Path(start)) if start else History())

    @property
    def _first_rows(self) -> float | None:
        return self.resumed.first_rows if self.resumed else None

    def _sketches(self, tokenizer: PreTrainedTokenizerBase) -> list[Sketch]:
        """What the model was trained on so far. This run may give it another tokenizer."""
        start, sketches = self.job.model.model_name_or_path, list(self.history.trained)
        if self.resumed or not (start and sketches):
            return sketches
        old = own_tokenizer(start, **self.job.model.hub_arguments(start))
        if old is None or old.get_vocab() == tokenizer.get_vocab():
            return sketches
        if not old.is_fast:
            return [Sketch.of_nothing_known(each.held_out) for each in sketches]
        saved = old.backend_tokenizer.to_str()
        return [replace(each, tokenizer=each.tokenizer or saved) for each in sketches]

    @property
    def _percentage(self) -> float:
        return 0 if self.sources.validation else self.job.data.validation_split_percentage

    @property
    def split_identity(self) -> str:
        flags = self.job.data
        identity = self.split.identity, bool(self.sources.validation), flags.sample_by
        if not self.sources.validation:  # a stream scores other rows
            return digest(identity, flags.streaming)
        return digest(*identity)

    @property
    def held_out_name(self) -> str:
        """The digest by which a sketch knows the texts that this run holds out."""
        if self.sources.validation:
            return self._validation_identity
        return split_name(self.split, self.job.data.sample_by)

    def history_after(self, corpus: Corpus) -> History:
        """What the run's saves store."""
        has_own_split = not self.sources.validation and self.split != NO_SPLIT
        split = self.split if has_own_split else None
        return History(split, corpus.trained, first_rows=self._first_rows)

    @property
    def is_tokenized(self) -> bool:
        return any(source.is_tokenized for part in self.sources for source in part)

    def rows(
        self,
        tokenizer: PreTrainedTokenizerBase,
        vocabulary: Vocabulary,
        length: int,
        respelled: dict[int, list[int]] | None = None,
    ) -> Corpus:
        flags, evaluates = self.job.data, self.job.do_eval
        asks_for_none = self.job.given.get("validation_split_percentage") == 0
        if evaluates and asks_for_none and not self.sources.validation:
            raise ValueError("There is nothing to evaluate on. Add --validation_file.")
        layout = RowFormat(tokenizer, flags.row_kind, length, respelled)
        if layout.folds_case and any("smiles" in each.notations for each in self.sources.train):
            warnings.warn(
                "This tokenizer folds case, so benzene (c1ccccc1) and cyclohexane (C1CCCCC1) get "
                "the same ids. Name a cased one, or train a new one with --no_lowercase.",
                stacklevel=2,
            )
        # This run's own search covers what an earlier one with the same rows has trained on.
        scored_rows = flags.max_eval_samples if flags.streaming else None
        rows = self.training_text_key, layout.identity(), flags.max_train_samples
        name = digest(rows, flags.streaming, scored_rows, self.split_identity)
        held_out = self.held_out_name
        sketches = self._sketches(tokenizer)
        earlier = [each for each in sketches if each.corpus != name]
        selection = RowSelection(
            self.split,
            flags.file_weights,
            flags.max_train_samples,
            flags.max_eval_samples,
            checks_overlap=not flags.evaluates_on_training_text,
            trained_before=earlier,
            held_out=[held_out] if self.sources.validation else [held_out, self.split_identity],
            first_rows=self._first_rows or 0,
        )
        columns = dict.fromkeys(n for part in self.sources for each in part for n in each.columns)
        corpus = self._corpus(layout, vocabulary, selection)._replace(columns=list(columns))
        if not corpus.trained:
            return corpus
        (own,) = corpus.trained
        own.corpus, own.held_out = name, "" if self.split == NO_SPLIT else held_out
        for each in sketches:
            if (each.corpus, each.length) == (name, own.length):
                np.minimum(own.entries, each.entries, out=own.entries)
        return corpus._replace(trained=[*earlier, own])

    def _corpus(self, layout: RowFormat, vocabulary: Vocabulary, selection: RowSelection) -> Corpus:
        flags, args, evaluates = self.job.data, self.job.training, self.job.do_eval
        seed = args.seed if args.data_seed is None else args.data_seed
        if flags.streaming:
            ((corpus, guard),) = distributed.run_on(
                args.process_index == 0,
                lambda: survey(self.sources, layout, vocabulary, selection, evaluates=evaluates),
            )
            if not self.sources.train:
                return corpus
            sieve = stream.Sieve(guard, corpus.trained[0].length, vocabulary)
            train = stream.training_stream(self.sources.train, layout, selection, seed, sieve)
            return corpus._replace(train=train)

        workers = flags.preprocessing_num_workers or cores()
        preparation = Preparation(layout, vocabulary, self.cache, workers, args.disable_tqdm, seed)
        corpus = distributed.run_first_on(
            args.local_process_index == 0,
            lambda: preparation.corpus(self.sources, selection, evaluates=evaluates),
        )
        is_endless = isinstance(corpus.train, stream.RowStream)
        if is_endless and self.job.counts_epochs:
            raise ValueError(
                "With these --file_weights, an epoch would repeat the smaller sources many times "
                "over before it has seen the largest. Set the run's length with --max_steps or "
                "--max_tokens."
            )
        return corpus


def is_too_large_to_digest(source: Source, job: Job) -> bool:
    return job.data.streaming and source.size > _MOST_DIGESTED


def _sources(job: Job, ignore: Ignore) -> Sources:
    data = job.data
    endings = {ending_of(Path(name)) for name in (*data.train_names, *(data.validation_file or ()))}
    reading = replace(
        data.reading(),
        overrides_endings=len(endings) == 1 and "" not in endings,  # so it can mean no other file
        trusts_quotes=job.given.get("quotes", False),
    )
    if data.is_builtin:
        return sources.from_builtin(reading)
    if data.dataset_name and not sources.is_saved(Path(data.dataset_name)):
        found = sources.from_hub(
            data.dataset_name,
            reading,
            needs_train=job.do_train,
            name=data.dataset_config_name,
            streaming=data.streaming,
            cache_dir=job.model.cache_dir,
            token=job.model.token,
        )
    else:
        found = sources.from_paths(list(map(Path, data.train_names)), reading, ignore)
    if not data.validation_file:
        return found
    paths = list(map(Path, data.validation_file))
    given = sources.from_paths(paths, reading, ignore, validation=True)
    return Sources(found.train, given.validation)
