"""The built-in filters, with one file for each topic."""
