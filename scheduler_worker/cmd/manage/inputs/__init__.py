"""The files that operators write: requests and fleets, as CSV or JSON."""
