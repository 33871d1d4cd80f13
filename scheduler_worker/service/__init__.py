"""The cache, the engine and the ledger as one scheduler, for any thread to call."""
