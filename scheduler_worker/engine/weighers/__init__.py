"""The built-in weighers, one topic a file."""
