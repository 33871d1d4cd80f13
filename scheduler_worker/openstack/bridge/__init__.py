"""Publishes a Nova cloud's hosts and aggregates. Call `load_nova` before importing from here."""
