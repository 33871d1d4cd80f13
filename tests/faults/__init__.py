"""A cloud under load, whose workers, broker and database are killed in turn."""
