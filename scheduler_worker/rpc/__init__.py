"""The oslo.messaging server and its endpoints."""
