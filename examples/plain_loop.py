"""labml's masking with exact counts, in a plain loop: python plain_loop.py [FILE of any text]"""

import sys
from pathlib import Path

import torch
from torch import nn

from mlm_collator import MLM
from mlm_collator.corpus.builtin import paragraphs

PAD, MASK = 0, 1
LENGTH, BATCH_SIZE, WIDTH, STEPS = 40, 64, 64, 600


class CharacterModel(nn.Module):
    """Any model will do. This one takes ids of shape (length, batch), as labml's models do."""

    def __init__(self, n_tokens: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(n_tokens, WIDTH)
        self.encoder = nn.LSTM(WIDTH, WIDTH, bidirectional=True)
        self.output = nn.Linear(2 * WIDTH, n_tokens)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        states, _ = self.encoder(self.embedding(ids))
        return self.output(states)


text = Path(sys.argv[1]).read_text(encoding="utf-8") if sys.argv[1:] else " ".join(paragraphs())
ids_of = {character: at for at, character in enumerate(sorted(set(text)), start=MASK + 1)}
ids = torch.tensor([ids_of[character] for character in text])
n_tokens = MASK + 1 + len(ids_of)


def random_batch() -> torch.Tensor:
    starts = torch.randint(len(ids) - LENGTH, (BATCH_SIZE,))
    return ids[starts + torch.arange(LENGTH)[:, None]]


torch.manual_seed(0)
labml = MLM(padding_token=PAD, mask_token=MASK, no_mask_tokens=[], n_tokens=n_tokens)
exact = MLM(
    padding_token=PAD, mask_token=MASK, no_mask_tokens=[], n_tokens=n_tokens, strategy="exact"
)
for name, mlm in (("labml's draws", labml), ("Exact counts", exact)):
    _, labels = mlm(random_batch())
    targets = (labels != PAD).sum(0)
    print(f"{name}: {targets.min()} to {targets.max()} targets in {LENGTH} characters.")

model = CharacterModel(n_tokens)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
loss_function = nn.CrossEntropyLoss(ignore_index=PAD)  # the labels hold PAD away from the targets

for step in range(STEPS + 1):
    inputs, labels = exact(random_batch())
    loss = loss_function(model(inputs).flatten(0, 1), labels.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

original = random_batch()
inputs, labels = exact(original.clone())
is_target = labels != PAD
predicted = torch.where(is_target, model(inputs).argmax(-1), inputs)
characters = ["", "•", *ids_of]  # by id: padding, the mask, and the text's own
for name, rows in {"original": original, "masked": inputs, "predicted": predicted}.items():
    print(f"{name:>9}: {''.join(characters[each] for each in rows[:, 0])!r}")
is_right = (predicted == original)[inputs == MASK]
print(f"It restores {is_right.float().mean():.0%} of this batch's masked characters.")
