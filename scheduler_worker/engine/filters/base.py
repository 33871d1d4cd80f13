"""Bases of the built-in filters."""

import abc
from typing import ClassVar

from scheduler_worker.plugin import Column, Filter, HostState, Mask, Search


class Check(Filter):
    """A filter that cannot be turned off. It runs before the others, and for forced hosts too."""

    once_per_request = True
    # Why a host fails, where that is always the same.
    objection: ClassVar[str] = ""

    def __init__(self) -> None:
        """Checks have no options."""

    def why_not(self, host: HostState, search: Search) -> str:
        return self.objection or super().why_not(host, search)


class CountingFilter(Filter):
    """A filter whose rule is a number of instances per node."""

    @abc.abstractmethod
    def capacity(self, search: Search) -> Column:
        """How many more instances each node may take. Never negative."""

    def mask(self, search: Search) -> Mask:
        return self.capacity(search) >= 1
