"""Alembic scripts that build the tables."""
