"""A cloud under load, whose workers, hosts, broker, database and clocks fail in turn."""
