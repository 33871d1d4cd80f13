"""The built-in weighers, with one file for each topic."""
