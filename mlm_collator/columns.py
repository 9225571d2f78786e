"""What a batch's columns mean, to the collators that write them and the models that read them."""

IGNORE_INDEX = -100  # the label that PyTorch's losses and Trainer skip
MAX_ROW_LENGTH = 2**20
