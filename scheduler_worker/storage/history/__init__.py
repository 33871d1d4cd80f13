"""Every decision with its request and its reasons, kept in the ledger's database."""
