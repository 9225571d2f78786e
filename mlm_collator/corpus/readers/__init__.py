"""Users' files -> records -> texts, with a file for each format. Start reading at `files.py`."""
