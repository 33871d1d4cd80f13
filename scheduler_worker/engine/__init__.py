"""Turns a request and the hosts into a decision. No I/O."""
