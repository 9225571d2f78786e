"""Moves a pretrained model to another tokenizer.

A new token's row is predicted from the company that it keeps, as in FOCUS (Dobler and de Melo,
2023). Here that is a ridge regression from co-occurrence vectors to the shared tokens' rows.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...ragged import Ragged
from ...vocabulary import tokens_by_id
from ...vocabulary.matching import match
from ..scratch.cooccurrence import Counts
from ..scratch.count_init import SAMPLE_TOKENS
from .head import fit_bias
from .resizing import resize, shift_positions, tables

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Tuned for the masked loss of multilingual BERT on Arabic Wikipedia, before any training.
_WIDTH = 300  # of the co-occurrence vectors
_RIDGE = 0.2
_COMPANY = 0.65  # its share in a frequent token's row. The rest is the mean of the token's pieces.
_FEW = 5  # occurrences. A shared token with fewer is no guide, and a new one gets half that share.


def replace_vocabulary(
    model: Any,
    old_tokenizer: PreTrainedTokenizerBase,
    new_tokenizer: PreTrainedTokenizerBase,
    texts: Iterable[str],
) -> Any:
    """A copy of a pretrained model for another tokenizer, as `train.py --new_vocabulary` makes.

    A token that both vocabularies have keeps its embedding, however each marks a word's start. Any
    other starts from its old pieces, and from the shared tokens that keep the same company in
    `texts`. The output's bias is fitted to the new frequencies. Train the result before using it.

    Args:
        model: A transformers model with its language-model head, tied or not, on any device.
        old_tokenizer: The model's own.
        new_tokenizer: The one to move to. It may be of another kind.
        texts: The training text. About four million tokens are counted, from all over a list or
            from the start of an iterator.

    Returns:
        A new model. The one that was given stays as it is.

    >>> from tokenizers import Tokenizer, models, pre_tokenizers
    >>> from transformers import BertConfig, BertForMaskedLM, PreTrainedTokenizerFast
    >>> def tokenizer(*words):
    ...     ids = {word: at for at, word in enumerate(["[PAD]", "[MASK]", "[UNK]", *words])}
    ...     backend = Tokenizer(models.WordLevel(ids, "[UNK]"))
    ...     backend.pre_tokenizer = pre_tokenizers.Whitespace()
    ...     special = {"pad_token": "[PAD]", "mask_token": "[MASK]", "unk_token": "[UNK]"}
    ...     return PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    >>> old, new = tokenizer("a", "fox"), tokenizer("fox", "ein", "Fuchs")
    >>> model = BertForMaskedLM(BertConfig(vocab_size=5, hidden_size=12, num_hidden_layers=1))
    >>> moved = replace_vocabulary(model, old, new, ["ein Fuchs", "ein fox"])
    >>> moved.get_input_embeddings().weight[3].equal(model.get_input_embeddings().weight[4])
    True
    """
    if not hasattr(model, "get_input_embeddings") or hasattr(model, "peft_config"):
        raise TypeError(
            f"replace_vocabulary takes a transformers model with no adapter or other wrapper, got "
            f"{type(model).__name__}."
        )
    check_tokenizers(model, old_tokenizer, new_tokenizer)
    sequences = _sample(texts, new_tokenizer)
    moved = copy.deepcopy(model).eval()
    move(moved, old_tokenizer, new_tokenizer, sequences)
    moved.name_or_path = moved.config.name_or_path = ""  # whose tokenizer is no longer this one's
    return moved.train(model.training)


def check_tokenizers(
    model: Any, old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase
) -> None:
    if (size := len(tokens_by_id(old))) > model.config.vocab_size:
        raise ValueError(
            f"The old tokenizer has {size:,} tokens, and the model {model.config.vocab_size:,}. "
            "Give the model's own."
        )
    for role in ("mask_token", "pad_token"):
        if getattr(old, role) and not getattr(new, role, None):
            raise ValueError(f"The model needs a {role}, and the new tokenizer has none. Add one.")


@torch.no_grad()
def move(
    model: Any, old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase, sequences: Ragged
) -> int:
    """Change the model itself, by `sequences` of new ids. Returns how many tokens are shared."""
    shared, pieces = match(old, new)
    sources = {index: [source] for index, source in shared.items()} | pieces
    bags = [sources[index] for index in range(len(sources))]
    ids = torch.tensor(list(chain(*bags)), dtype=torch.long)
    sizes = torch.tensor([len(bag) for bag in bags])

    def means(table: Tensor) -> Tensor:
        flat = table.reshape(len(table), -1).float().cpu().contiguous()
        rows = F.embedding_bag(ids, flat, sizes.cumsum(0) - sizes, mode="mean")
        rows[sizes == 0] = flat[: len(old)].mean(0)
        return rows.reshape(-1, *table.shape[1:])

    shift_positions(model, new.pad_token_id)
    resize(model, means, vocab_size=len(bags), **_renamed_ids(model.config, shared, new))
    if generation := getattr(model, "generation_config", None):
        vars(generation).update(_renamed_ids(generation, shared, new))
    if pieces:
        ordinary = shared.keys() - {*new.all_special_ids}
        start_from_company(model, list(pieces), sorted(ordinary), sequences)
        if new.mask_token_id is not None and not model.config.is_encoder_decoder:
            fit_bias(model, new, sequences)
    return len(shared)


def _renamed_ids(
    config: Any, shared: dict[int, int], new: PreTrainedTokenizerBase
) -> dict[str, Any]:
    """The new values of the settings that name ids, such as `eos_token_id`."""
    renamed = {source: index for index, source in shared.items()}
    settings: dict[str, Any] = {
        name: renamed.get(value, getattr(new, name, None))
        for name, value in vars(config).items()
        if name.endswith("_token_id") and isinstance(value, int)
    }
    if getattr(config, "vocab_list", None):  # ESM's
        settings["vocab_list"] = tokens_by_id(new)
    return settings | {"pad_token_id": new.pad_token_id}


@torch.no_grad()
def start_from_company(
    model: Any, new: Sequence[int], known: Sequence[int], sequences: Ragged
) -> None:
    """Move the rows of the `new` ids towards those that the `known` ones predict for them."""
    counts = Counts(sequences)
    ids = torch.from_numpy(counts.ids)
    seen = torch.from_numpy(counts.counts).float()[:, None]
    wanted = torch.isin(ids, torch.tensor(new))
    guides = torch.isin(ids, torch.tensor(known)) & (seen[:, 0] >= _FEW)
    if not (wanted.any() and guides.any()):
        return
    features = torch.cat([counts.vectors(_WIDTH), 0.1 * seen.log()], dim=1)
    features -= features[guides].mean(0)
    given = features[guides]
    solved = torch.linalg.solve(given.T @ given + _RIDGE * torch.eye(_WIDTH + 1), given.T)
    share = _COMPANY * seen[wanted] / (seen[wanted] + _FEW)
    for table, axis in tables(model).items():
        rows = table.movedim(axis, 0)
        own, others = (rows[ids[each]].float().cpu() for each in (wanted, guides))
        flat = others.reshape(len(others), -1)
        predicted = flat.mean(0) + features[wanted] @ (solved @ flat)
        mixed = own.reshape(len(own), -1).lerp(predicted, share)
        rows[ids[wanted]] = mixed.reshape(own.shape).to(table)


def _sample(texts: Any, tokenizer: PreTrainedTokenizerBase) -> Ragged:
    if isinstance(texts, str | Mapping):
        raise ValueError(f"texts must be a list of strings, got one {type(texts).__name__}.")
    if isinstance(texts, Sequence):
        order = np.random.default_rng(0).permutation(len(texts)).tolist()
        texts = map(texts.__getitem__, order)
    texts, rows, total = iter(texts), [], 0
    while total < SAMPLE_TOKENS and (batch := list(islice(texts, 256))):
        if strangers := [text for text in batch if not isinstance(text, str)]:
            raise ValueError(f"texts must be strings, and one is {strangers[0]!r:.60}.")
        filled = [text for text in batch if text.strip()]
        for ids in tokenizer(filled, verbose=False)["input_ids"] if filled else ():
            rows.append(np.array(ids, np.int32))
            total += len(ids)
    if not total:
        raise ValueError("The texts hold no tokens to count.")
    return Ragged.of_sizes(np.array([*map(len, rows)]), np.concatenate(rows))
