"""Holds in a running worker: what operators do with them, and the upkeep of their slots."""
