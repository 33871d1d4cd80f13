"""Placing on the spare pool, whose hosts take their type from their first instance."""
