"""What a built-in filter may have a say in besides which nodes pass: a base class for each."""

import abc
from collections.abc import Sequence
from typing import Any

from scheduler_worker.model.records import Claim
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Request, Search


class Steers(Filter):
    """Has any of them."""


class SetsLimits(Steers):
    @abc.abstractmethod
    def limits(self, host: HostState, search: Search) -> dict[str, Any]:
        """Fields of `Limits` for a host that passed."""


class AmendsClaims(Steers):
    @abc.abstractmethod
    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        """Add to the claim of a pick, such as a group place. Runs for forced hosts too."""


class VetoesAlternates(Steers):
    @abc.abstractmethod
    def allows_alternates(self, search: Search) -> bool:
        """False if an unclaimed second choice could break the rule. Asked after the picks."""


class PrefersNodes(Steers):
    @abc.abstractmethod
    def preference(self, search: Search) -> Mask:
        """The candidates to choose among, if any. The others stay in the running for later."""


class OpensReserve(PrefersNodes):
    """Lets a request use nodes that are otherwise closed, as a last resort."""

    @abc.abstractmethod
    def reserve(self, search: Search) -> Mask: ...

    @abc.abstractmethod
    def oversee(self, step: Filter, request: Request) -> Filter:
        """What to run in place of each of the request's steps. Asked for forced hosts too."""

    def preference(self, search: Search) -> Mask:
        return ~self.reserve(search)


class Coupling:
    """A way in which a pick on one node can change another node's `capacity`.

    `room` is how many instances each node could take by itself.
    """

    def total(self, room: Column) -> float | None:
        """The most instances that one request could place, if arithmetic can tell."""
        return None

    def route(self, room: Column) -> list[Mask] | None:
        """Where each of the first instances must go, if a pick can stand in a later one's way.

        Asked only after a dead end, with the picks undone.
        """
        return None


class CouplesNodes(Steers):
    @abc.abstractmethod
    def couplings(self, search: Search) -> Sequence[Coupling]:
        """Those that hold as things stand."""
