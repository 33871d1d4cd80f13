"""What a worker tells its operator unasked: a log of decisions, metrics and its health."""
