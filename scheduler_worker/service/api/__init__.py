"""The RPC methods. Each reads its arguments through `bus.wire`, and calls the service."""
