"""Changes to a pretrained model: its vocabulary, its positions, its head and new terms."""
