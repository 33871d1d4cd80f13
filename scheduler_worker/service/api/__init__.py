"""The RPC methods. Each reads its arguments through `wire` and calls the scheduler."""
