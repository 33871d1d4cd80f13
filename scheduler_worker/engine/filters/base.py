"""Base classes of the built-in checks and filters."""

import abc
from typing import ClassVar

from scheduler_worker.plugin import Column, Filter, HostState, Mask, Search


class Check(Filter):
    """A filter that cannot be turned off. It runs before the others, and for forced hosts too.

    A check runs once it is listed in `engine/always_on.py`. It needs a `mask`, and a `name` for
    refusals to show. If its verdict depends on what a node holds, set `once_per_request` to False,
    or a request for many instances is checked only for the first. If it is a limit on their number,
    also derive it from `CountingFilter`, and write `capacity` in place of `mask`. A rebuild
    skips it unless it sets `run_on_rebuild`. If it reads scheduler hints, list them in `hints`.
    """

    once_per_request = True
    # `explain` shows this for a host that fails. Override `why_not` if the reason varies.
    objection: ClassVar[str] = ""

    def __init__(self) -> None:
        """Checks have no options."""

    def why_not(self, host: HostState, search: Search) -> str:
        return self.objection or super().why_not(host, search)


class CountingFilter(Filter):
    """A filter whose rule is a number of instances per node."""

    @abc.abstractmethod
    def capacity(self, search: Search) -> Column:
        """Returns how many more instances each node may take, which must not be negative."""

    def mask(self, search: Search) -> Mask:
        return self.capacity(search) >= 1
