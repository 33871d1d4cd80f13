"""The nodes, and what they report."""
