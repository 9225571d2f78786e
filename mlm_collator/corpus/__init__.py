"""Users' files -> texts -> rows, for both commands."""
