"""Programs that try things on a draft: explain, capacity, holds, moves, failover, simulation."""
