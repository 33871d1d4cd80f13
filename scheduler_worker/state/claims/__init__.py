"""A claim's life, from the attempt that makes it to the report that replaces it."""
