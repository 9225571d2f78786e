"""Loading, initialising and adapting a model, its optimizer, and predicting with it."""
