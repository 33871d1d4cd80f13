"""Turns a request and the hosts into a decision. Nothing in this package does I/O to decide."""
