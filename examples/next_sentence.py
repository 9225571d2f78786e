"""BERT's own pretraining, with sentence pairs: python next_sentence.py [FILE, a document a line]"""

import random
import re
import sys
from pathlib import Path

from datasets import Dataset
from transformers import AutoTokenizer, BertConfig, BertForPreTraining, TrainingArguments

from mlm_collator import MLMCollator, MLMTrainer, muon_optimizer, start_from_counts
from mlm_collator.corpus.builtin import paragraphs

FOLLOWS, RANDOM = 0, 1  # BERT's labels. For ALBERT's sentence order, swap the two for label 1.

lines = Path(sys.argv[1]).read_text(encoding="utf-8").splitlines() if sys.argv[1:] else paragraphs()
documents = [re.split(r"(?<=[.!?])\s+", line.strip()) for line in dict.fromkeys(lines)]
documents = [sentences for sentences in documents if len(sentences) > 1]
random.seed(0)
random.shuffle(documents)
held_out, training = documents[: len(documents) // 20], documents[len(documents) // 20 :]

tokenizer = AutoTokenizer.from_pretrained("google/bert_uncased_L-2_H-128_A-2")
tokenizer = tokenizer.train_new_from_iterator(training, vocab_size=4096, show_progress=False)


def sentence_pairs(documents: list[list[str]]) -> Dataset:
    """Each sentence with the next one, or half of the time with one from another document."""
    firsts, seconds, labels = [], [], []
    for number, sentences in enumerate(documents):
        for at, sentence in enumerate(sentences[:-1]):
            label = random.choice([FOLLOWS, RANDOM])
            other = documents[number - random.randrange(1, len(documents))]
            firsts.append(sentence)
            seconds.append(sentences[at + 1] if label == FOLLOWS else random.choice(other[1:]))
            labels.append(label)
    rows = tokenizer(firsts, seconds, truncation=True, max_length=64, return_token_type_ids=True)
    return Dataset.from_dict({**rows, "next_sentence_label": labels})


rows, collator = sentence_pairs(training), MLMCollator(tokenizer)
sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4}
config = BertConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
args = TrainingArguments(
    "bert-with-pairs",
    num_train_epochs=1,
    per_device_train_batch_size=32,
    warmup_steps=20,
    save_strategy="no",
    report_to="none",
)
model = start_from_counts(BertForPreTraining(config), collator, rows)
trainer = MLMTrainer(
    model,
    args,
    collator,
    train_dataset=rows,
    eval_dataset=sentence_pairs(held_out),
    processing_class=tokenizer,
    optimizers=(muon_optimizer(model), None),
    # Of the two heads' logits, keep only the second one's guesses.
    preprocess_logits_for_metrics=lambda logits, labels: logits[1].argmax(-1),
    compute_metrics=lambda found: {"pairs": (found.predictions == found.label_ids[1]).mean()},
)
trainer.train()
trainer.save_model()

scores = trainer.evaluate()
print(f"Held-out accuracy: {scores['eval_accuracy']:.1%} at masked tokens,", end=" ")
print(f"and {scores['eval_pairs']:.1%} on {len(trainer.eval_dataset):,} sentence pairs.")
