"""Loading a model, initialising a new one, its optimizer, and sampling from it."""
