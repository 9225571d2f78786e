"""What makes a new model learn fast: its starting weights and its optimizer. Knows no Trainer."""
