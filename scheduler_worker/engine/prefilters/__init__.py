"""Pre-filters add the traits and aggregates that a request implies, before any filter runs."""
