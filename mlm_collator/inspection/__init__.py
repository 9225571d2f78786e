"""What a collator does: `audit` and `explain`."""
