"""ELECTRA, with checkpoints and a resume: python electra.py [FILE with a text a line]"""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from transformers import ElectraConfig, ElectraForMaskedLM, ElectraForPreTraining

from mlm_collator import MLMCollator, MLMTrainer
from mlm_collator.corpus.builtin import paragraphs


class Electra(torch.nn.Module):
    """A small generator fills the masks, and the discriminator says which tokens were replaced."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        shared = {"vocab_size": vocab_size, "embedding_size": 64, "num_hidden_layers": 2}
        small = ElectraConfig(hidden_size=32, intermediate_size=128, **shared)
        large = ElectraConfig(hidden_size=128, intermediate_size=512, **shared)
        self.generator = ElectraForMaskedLM(small)
        self.discriminator = ElectraForPreTraining(large)
        self.discriminator.electra.embeddings = self.generator.electra.embeddings

    def forward(self, input_ids: Any, attention_mask: Any, labels: Any) -> dict[str, Any]:
        generated = self.generator(input_ids, attention_mask, labels=labels)
        is_target = labels != -100
        guesses = torch.distributions.Categorical(logits=generated.logits[is_target].detach())
        filled = input_ids.masked_scatter(is_target, guesses.sample())
        judged = self.discriminator(filled, attention_mask, labels=is_target & (filled != labels))
        both = torch.stack([generated.loss, judged.loss]).detach()
        # What stands beside the loss reaches compute_metrics, and needs a row for each example.
        return {"loss": generated.loss + 50 * judged.loss, "both": both.expand(len(labels), 2)}


def both_losses(found: Any) -> dict[str, float]:
    generator, discriminator = found.predictions.mean(0)
    return {"generator": generator, "discriminator": discriminator}


lines = Path(sys.argv[1]).read_text(encoding="utf-8").splitlines() if sys.argv[1:] else paragraphs()
texts = sorted({line.strip() for line in lines} - {""})
tokenizer = transformers.AutoTokenizer.from_pretrained("google/bert_uncased_L-2_H-128_A-2")
tokenizer = tokenizer.train_new_from_iterator(texts, vocab_size=2048, show_progress=False)
ids = tokenizer(texts, truncation=True, max_length=48)["input_ids"]
rows = Dataset.from_dict({"input_ids": ids}).train_test_split(test_size=0.05, seed=0)

for checkpoint in (None, "electra/checkpoint-100"):  # a whole run, and its end once more
    transformers.set_seed(0)
    trainer = MLMTrainer(
        Electra(len(tokenizer)),
        transformers.TrainingArguments(
            "electra",
            max_steps=150,
            save_steps=50,
            per_device_train_batch_size=16,
            learning_rate=2e-3,
            report_to="none",
        ),
        MLMCollator(tokenizer, mask_replace_prob=0.85, random_replace_prob=0),
        train_dataset=rows["train"],
        eval_dataset=rows["test"],
        compute_metrics=both_losses,
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    torch.manual_seed(0)  # an evaluation's masks are fixed, but the generator's draws are not
    scores = trainer.evaluate()
    print(f"From {checkpoint or 'the start'}: generator {scores['eval_generator']:.6f},", end=" ")
    print(f"discriminator {scores['eval_discriminator']:.6f}")

trainer.model.discriminator.save_pretrained("electra/discriminator")
tokenizer.save_pretrained("electra/discriminator")
