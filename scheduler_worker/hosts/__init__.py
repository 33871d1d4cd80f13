"""The host cache: columns, aggregates, domains and the claims in force."""
