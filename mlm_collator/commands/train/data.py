"""A job's flags -> its sources and its rows, with each machine preparing them once at most."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ...corpus import sources, stream
from ...corpus.cache import Cache, digest, glimpse
from ...corpus.formats import Reading
from ...corpus.layout import Layout
from ...corpus.rows import Preparation
from ...corpus.selection import Corpus, Selection
from ...corpus.sources import Sources
from ...corpus.workers import cores
from ...vocabulary import Vocabulary
from . import ranks
from .arguments import Job


@dataclass(frozen=True)
class Data:
    job: Job
    sources: Sources
    identities: list[str]  # of the training sources' content
    cache: Cache
    first_rows: bool

    @classmethod
    def load(cls, job: Job, *, first_rows: bool = False) -> Data:
        """With `first_rows`, as version 0.1 did: all files as one, and no white space kept."""
        is_first = job.training.local_process_index == 0
        cache = Cache.at(job.model.cache_dir, refresh=job.data.overwrite_cache and is_first)

        def load() -> Data:
            found = _sources(job, replace(job.data.reading(), indentation=not first_rows))
            if first_rows:
                found = Sources(*map(sources.joined, found))
            identify = glimpse if job.data.streaming else cache.identity
            return cls(job, found, list(map(identify, found.train)), cache, first_rows)

        if first_rows and job.data.file_weights:
            raise ValueError("A run begun by version 0.1 cannot take --file_weights. Drop them.")
        data = ranks.run_first_on(is_first, load)
        if len(set(ranks.gather(data.identity))) > 1:
            raise ValueError("The corpus differs between the machines. Copy it to each again.")
        return data

    @property
    def identity(self) -> str:
        return digest(self.identities)

    @property
    def is_tokenized(self) -> bool:
        return any(source.is_tokenized for part in self.sources for source in part)

    def rows(
        self, tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary, length: int
    ) -> Corpus:
        flags, args, evaluates = self.job.data, self.job.training, self.job.do_eval
        layout = Layout(tokenizer, flags.row_kind, length, line_breaks=not self.first_rows)
        selection = Selection(
            0 if self.sources.validation else flags.validation_split_percentage,
            flags.file_weights,
            flags.max_train_samples,
            flags.max_eval_samples,
            by_file=not self.first_rows,
        )
        if evaluates and not (self.sources.validation or selection.held_out):
            raise ValueError("There is nothing to evaluate on. Add --validation_file.")
        if flags.streaming:
            (corpus,) = ranks.run_on(
                args.process_index == 0,
                lambda: stream.survey(
                    self.sources, layout, vocabulary, selection, evaluates=evaluates
                ),
            )
            if not self.sources.train:
                return corpus
            seed = args.seed if args.data_seed is None else args.data_seed
            train = stream.training_stream(self.sources.train, layout, selection, seed)
            return corpus._replace(train=train)

        workers = flags.preprocessing_num_workers or cores()
        preparation = Preparation(layout, vocabulary, self.cache, workers, args.disable_tqdm)
        return ranks.run_first_on(
            args.local_process_index == 0,
            lambda: preparation.corpus(self.sources, selection, evaluates=evaluates),
        )


def _sources(job: Job, reading: Reading) -> Sources:
    data = job.data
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
        paths = data.train_file or filter(None, [data.dataset_name])
        found = sources.from_paths(list(map(Path, paths)), reading)
    if not data.validation_file:
        return found
    given = sources.from_paths(list(map(Path, data.validation_file)), reading, validation=True)
    return Sources(found.train, given.validation)
