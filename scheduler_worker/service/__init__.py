"""The running worker: cache, ledger and engine put together."""
