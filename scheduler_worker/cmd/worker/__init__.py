"""scheduler-worker: the daemon that answers calls."""
