"""Aggregates, failure domains, and where the members of groups are."""
