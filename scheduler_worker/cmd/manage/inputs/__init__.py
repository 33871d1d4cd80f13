"""Reads the files that operators write: requests, fleets and stacks, as CSV, JSON or YAML."""
