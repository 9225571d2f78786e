"""Readers of files with columns: CSV and TSV, Parquet and Arrow."""
