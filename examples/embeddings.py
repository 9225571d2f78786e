"""Nearest words and sentences under a new model: python embeddings.py [FILE with a text a line]"""

import sys
from collections import Counter
from pathlib import Path

import torch
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer

from mlm_collator import pretrain
from mlm_collator.corpus.builtin import paragraphs

FOLDER = "embeddings-bert"


def show_neighbours(names: list[str], vectors: torch.Tensor, asked: range, count: int) -> None:
    """By cosine. The mean is taken off first, since all of a model's vectors share much of it."""
    directions = normalize(vectors - vectors.mean(0))
    for index in asked:
        similarities = directions @ directions[index]
        similarities[index] = -1
        print(names[index])
        for other in similarities.topk(count).indices:
            print(f"    {similarities[other]:.2f}  {names[other]}")


def main() -> None:
    files = sys.argv[1:]
    lines = Path(files[0]).read_text(encoding="utf-8").splitlines() if files else paragraphs()

    # The same as `python train.py` with these flags. With `auto`, a finished run is not repeated.
    flags = f"--output_dir {FOLDER} --max_steps 200 --max_seq_length 64 --max_eval_samples 200"
    corpus = ["--train_file", *files] if files else []
    pretrain.main([*flags.split(), *corpus, "--resume_from_checkpoint", "auto"])

    tokenizer = AutoTokenizer.from_pretrained(FOLDER)
    model = AutoModel.from_pretrained(FOLDER, add_pooling_layer=False).requires_grad_(False)
    texts = [text for text in dict.fromkeys(map(str.strip, lines)) if 0 < len(text) < 100][:2000]

    print("\nA word's vector is its row of the embedding table.")
    counts = Counter(token for text in texts for token in tokenizer.tokenize(text))
    words = [token for token, _ in counts.most_common() if token.isalpha() and len(token) > 3]
    table = model.get_input_embeddings().weight
    show_neighbours(words, table[tokenizer.convert_tokens_to_ids(words)], range(4), count=3)

    print("\nA sentence's vector is the mean of its tokens' last states.")
    means = []
    for at in range(0, len(texts), 64):
        batch = tokenizer(texts[at : at + 64], padding=True, truncation=True, return_tensors="pt")
        mask = batch["attention_mask"][..., None]
        means.append((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
    show_neighbours(texts, torch.cat(means), range(3), count=2)


if __name__ == "__main__":  # train.py starts workers, which may import this file
    main()
