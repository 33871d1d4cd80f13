"""Bases of the built-in filters."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from scheduler_worker.hosts.domains import Domains
from scheduler_worker.hosts.fleet import Fleet
from scheduler_worker.model.records import Claim
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Request, Search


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


class Bond(NamedTuple):
    """A rule that binds the instances of one request to each other, across nodes."""

    domains: Domains
    # How many more each domain may take. None: all go in the domains of the first.
    free: Column | None = None


class SteeringFilter(Filter):
    """A filter with a say in more than which nodes pass. Each hook is optional."""

    # The resource class whose always-on check uses `ratio` in place of the nodes' own.
    sets_ratio_of: ClassVar[str | None] = None
    # Set to have `preference` heard. Lower ranks are heard first.
    preference_rank: ClassVar[int | None] = None
    # Its verdict on a node depends on what other nodes hold.
    looks_across_nodes: ClassVar[bool] = False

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

    def preference(self, search: Search) -> Mask:
        """The nodes to choose among for this instance, if any of them has passed every step.

        The others stay in the running for later instances.
        """
        return search.candidates

    def oversee(self, step: Filter, request: Request) -> Filter:
        """What to run in place of each of the request's steps. Asked for forced hosts too."""
        return step

    def bonds(self, search: Search) -> Sequence[Bond]:
        """How it couples nodes, if bonds can say all of it."""
        return ()

    def couples_nodes(self, search: Search) -> bool:
        """Whether a pick on one node can change another node's `capacity`."""
        return False

    def total(self, search: Search, room: Column) -> float | None:
        """The most instances that one request could place, if arithmetic can tell."""
        return None

    def route(self, search: Search, room: Column) -> list[Mask] | None:
        """Where each of the first instances must go, for the whole request to fit.

        Asked only after a dead end, with the picks undone. `room` is how many instances each
        node can take. None if no pick can stand in the way of a later one under this filter.
        """
        return None
