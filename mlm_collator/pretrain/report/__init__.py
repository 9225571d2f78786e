"""What a run shows and saves about itself: its progress, scores, samples and model card."""
