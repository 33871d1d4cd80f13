"""Recording each decision, with its request and its reasons."""
