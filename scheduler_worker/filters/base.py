"""Bases of the built-in filters."""

import abc
from typing import Any, ClassVar

from scheduler_worker.hosts.fleet import Fleet
from scheduler_worker.model.records import Claim
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Search


class Check(Filter):
    """A filter that cannot be turned off. It runs before the others, and for forced hosts too."""

    once_per_request = True

    def __init__(self) -> None:
        """Checks have no options."""


class CountingFilter(Filter):
    """A filter whose rule is a number of instances per node."""

    @abc.abstractmethod
    def capacity(self, search: Search) -> Column:
        """How many more instances each node may take. Never negative."""

    def mask(self, search: Search) -> Mask:
        return self.capacity(search) >= 1


class SteeringFilter(Filter):
    """A filter with a say in more than which nodes pass. Each hook is optional."""

    # The resource class whose always-on check uses `ratio` in place of the nodes' own.
    sets_ratio_of: ClassVar[str | None] = None

    def ratio(self, fleet: Fleet) -> Column | float:
        return 1.0

    def limits(self, host: HostState, search: Search) -> dict[str, Any]:
        """Fields of `Limits` for a host that passed."""
        return {}

    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        """Add to the claim of a pick, such as a group place. Runs for forced hosts too."""
        return claim

    def allows_alternates(self, search: Search) -> bool:
        """False if an unclaimed second choice could break the rule. Asked after the picks."""
        return True

    def dead_ends(self, search: Search, room: Column) -> Mask | None:
        """Where not to start again, now that `search.picks` left no node for the next instance.

        The picks have been undone, and `room` is how many instances each node can take.
        None if the rule did not tie the later instances to the first.
        """
        return None
