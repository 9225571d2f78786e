"""What `MLMTrainer` adds to the loading and saving of checkpoints."""
