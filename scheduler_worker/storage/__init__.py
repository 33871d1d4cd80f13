"""What outlives a process, in SQL: the ledger, the history of decisions, and their migrations."""
