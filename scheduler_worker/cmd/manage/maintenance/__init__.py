"""scheduler-manage maintenance ...

`run.py` is the command that carries a run out. It has `rounds.py` choose each round, `steps.py`
take the round's hosts through it, and `hooks.py` start the operator's programs. `listing.py` has
the commands that only look or delete.
"""
