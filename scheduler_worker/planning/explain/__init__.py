"""Explains where a request would be placed, or why it would be refused."""
