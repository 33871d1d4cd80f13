"""A cloud under load, whose workers, broker, database and clocks fail in turn."""
