"""Reads users' files into texts, splits them, and tokenizes them into rows."""
