"""The batch solver, which places all the instances of a request at once.

Each node is asked once how many instances it can take (constraints.py) and at what cost (costs.py).
The answers form a `Problem` (problem.py). solve.py drops the nodes that cannot matter (pruning.py),
and hands the rest to a greedy solver (fast.py) or an exact one (exact.py).
"""
