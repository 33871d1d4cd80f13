"""The revisions of the history's tables, which the ledger's environment runs."""
