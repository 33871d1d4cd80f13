"""Plans of moves: drain, evacuate, roll, room, repair, balance, consolidate and relieve.

Start with `Goal` in `base.py` and `Mover` in `moving.py`. These words recur:

guest
    An instance as the planner knows it, with the request that would place it again.
bystander
    A guest that is moved only to make room for another.
soft penalty
    How many members of a guest's group are where its soft policy does not want them.
effort
    A limit on a search, counted in scheduling decisions, so that a plan does not depend on the
    speed of the machine.
"""
