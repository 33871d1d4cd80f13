"""Converts the messages on the bus, in each of their versions, to and from the model's types.

Start with `request.py` for a call, `reply.py` for its answer, and `report.py` for a host's report.
Nothing that arrives is trusted: a reader raises InvalidRequest, which names the field at fault.
"""
