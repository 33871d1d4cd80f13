"""Replays requests on a fleet with the real engine, and no broker or ledger."""
