"""The message bus: the formats of the messages, and the RPC server and transport."""
