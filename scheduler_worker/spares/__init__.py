"""The spare pool: hosts that take a type on demand."""
