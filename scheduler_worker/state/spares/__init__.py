"""The spare pool: hosts that take their type from their first instance."""
