"""The use of oslo.messaging: its transport, its server, and errors on the wire."""
