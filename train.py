"""Train a masked language model: `accelerate launch train.py --help`."""

from mlm_collator.pretrain import main

if __name__ == "__main__":
    main()
