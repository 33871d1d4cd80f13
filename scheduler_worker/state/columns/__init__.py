"""Growable storage, derived columns and indexes. Knows nothing of scheduling."""
