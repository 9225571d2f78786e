"""Adapt a BERT in transformers' own Trainer: python stock_trainer.py [FILE with a text a line]"""

import sys
from pathlib import Path

from datasets import Dataset
from transformers import AutoModelForMaskedLM, AutoTokenizer, Trainer, TrainingArguments

from mlm_collator import MaskingCallback, MLMCollator, fast_model
from mlm_collator.corpus.builtin import paragraphs

NAME = "google/bert_uncased_L-2_H-128_A-2"

lines = Path(sys.argv[1]).read_text(encoding="utf-8").splitlines() if sys.argv[1:] else paragraphs()
texts = sorted({line.strip() for line in lines} - {""})

tokenizer = AutoTokenizer.from_pretrained(NAME)
rows = Dataset.from_dict(dict(tokenizer(texts, truncation=True, max_length=128)))
rows = rows.train_test_split(test_size=0.01, seed=0)

collator = MLMCollator(tokenizer, mlm_probability=0.15)
trainer = Trainer(
    # It skips the padding, and the logits that meet no label.
    model=fast_model(AutoModelForMaskedLM.from_pretrained(NAME)),
    args=TrainingArguments(
        "adapted-bert",
        max_steps=150,
        per_device_train_batch_size=32,
        learning_rate=5e-4,
        save_strategy="no",
        report_to="none",
    ),
    data_collator=collator,
    train_dataset=rows["train"],
    eval_dataset=rows["test"],
    processing_class=tokenizer,
    # Without this, every evaluation would draw other masks.
    callbacks=[MaskingCallback(collator)],
)

before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
again = trainer.evaluate()["eval_loss"]
trainer.save_model()

print(f"Held-out loss: {before:.4f} before, {after:.4f} after, and {again:.4f} once more.")
