"""How users write a loss, and what they do to labels on the way to it."""

import torch
from support import PAD
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import MaskedLMOutput


def by_gathering(logits, labels):
    losses = -logits.log_softmax(2).gather(2, labels[..., None])[..., 0]
    return losses[labels != PAD].mean()


def by_sign(logits, labels):
    return cross_entropy(logits[labels >= 0], labels[labels >= 0])


def unreduced(logits, labels):
    return cross_entropy(logits.mT, labels, reduction="none")[labels != -100].mean()


LOSSES = {
    "ignores -100": lambda logits, labels: cross_entropy(logits.flatten(0, 1), labels.view(-1)),
    "keeps what is not -100": unreduced,
    "keeps what is not negative": by_sign,
    "ignores the pad id": lambda logits, labels: cross_entropy(logits.mT, labels, ignore_index=PAD),
    "gathers at the pad id too": by_gathering,
}


def with_loss(model, loss):
    """The model as an instance of a user's subclass, which computes `loss(logits, labels)`."""

    class Own(type(model)):
        def forward(self, input_ids, attention_mask=None, position_ids=None, labels=None):
            inputs = {"attention_mask": attention_mask}
            if position_ids is not None:
                inputs["position_ids"] = position_ids
            logits = super().forward(input_ids, **inputs).logits
            return MaskedLMOutput(None if labels is None else loss(logits, labels), logits)

    model.__class__ = Own
    return model


def _first_column(labels):
    return (torch.arange(labels.shape[1]) == 0).expand(labels.shape)


def _blanked_in_place(labels):
    labels = labels.clone()
    labels[:, 0] = -100
    return labels


def _copied_into_blanks(labels):
    room = torch.full(labels.shape, -100)
    room[:, 1:] = labels[:, 1:]
    return room


# A row's first token is never a target, so each of these leaves the targets as they were.
LABEL_OPERATIONS = {
    "repeat_interleave": lambda y: y.repeat_interleave(2, 0)[::2].contiguous(),
    "where": lambda y: torch.where(~_first_column(y), y, -100),
    "masked_fill": lambda y: y.masked_fill(_first_column(y), -100),
    "pad": lambda y: pad(y[:, 1:], (1, 0), value=-100),
    "cat": lambda y: torch.cat([torch.full((len(y), 1), -100), y[:, 1:]], 1),
    "cat, by name": lambda y: torch.cat(tensors=[y[:1], y[1:]], dim=0),
    "index_select, by name": lambda y: torch.index_select(
        input=y, dim=0, index=torch.arange(len(y))
    ),
    "pad_sequence": lambda y: pad_sequence(list(y), True, -100),
    "tile": lambda y: torch.tile(y, (2, 1))[: len(y)],
    "assignment": _blanked_in_place,
    "a copy into blanks": _copied_into_blanks,
}
