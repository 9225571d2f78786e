"""How a new model starts and learns: counts, local attention and Muon."""
