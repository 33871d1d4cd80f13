"""All that a decision reads: the nodes, what is promised on them, and drafts of changes."""
