"""The holds in force, and their slots."""
