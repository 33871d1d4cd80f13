"""scheduler-manage maintenance ...

`run.py` is the command that carries a run out, with `rounds.py` for the steps of each round and
`hooks.py` for the operator's programs. `listing.py` has the commands that only look or delete.
"""
