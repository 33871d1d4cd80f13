"""The running worker: its parts put together, its upkeep and its health."""
