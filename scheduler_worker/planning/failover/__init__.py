"""Room for a failure: the reserve that admission keeps, and `survive`, which tries it out.

Start with `Reserve` in `reserve.py`, and `FailoverCheck` in `check.py`. These words recur:

domain
    The nodes that may fail together, such as one host or one rack.
kind
    Instances that take the same room and suit the same nodes. They are counted, and not listed.
need
    A kind or, for a member of a group with a hard rule, that one instance.
fallback
    The node on which an instance would be built again if its domain failed.
load
    All that one domain would send to one node. The node reserves the largest of its loads.
homeless
    An instance that has no fallback for lack of room. While there is one, the reserve is *short*.
unrebuildable
    An instance that no amount of room would give a fallback.
"""
