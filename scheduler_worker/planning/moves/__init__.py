"""Plans that move instances: drain, room, repair, balance and consolidate."""
