"""Filters and weighers that were written for Nova, run in a child process."""
