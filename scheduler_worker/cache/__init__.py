"""The fleet, its topology and its claims put together, with drafts and snapshots."""
