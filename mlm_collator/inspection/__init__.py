"""Seeing what a collator does: `auditing` measures its rates, `explaining` shows an example."""
