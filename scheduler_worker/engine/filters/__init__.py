"""The built-in filters, one topic a file."""
