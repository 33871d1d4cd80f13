"""Frozen, typed values that every other package shares."""
