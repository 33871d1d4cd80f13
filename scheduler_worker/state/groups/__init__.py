"""The groups that the ledger knows, and which instances are in them."""
