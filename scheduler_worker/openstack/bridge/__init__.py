"""Publishes the hosts and aggregates that a Nova cloud has in its databases and in Placement."""
