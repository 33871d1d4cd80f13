"""What a built-in filter may have a say in besides which nodes pass: a base class for each."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from scheduler_worker.model.groups import Group
from scheduler_worker.model.records import Claim
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Request, Search


class Steers(Filter):
    """The base of the classes below. A chain looks for them only among its steps of this class."""


class SetsLimits(Steers):
    @abc.abstractmethod
    def limits(self, host: HostState, search: Search) -> dict[str, Any]:
        """Fields of `Limits` for a host that passed."""


class AmendsClaims(Steers):
    @abc.abstractmethod
    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        """Add to the claim of a pick, such as the slot that it takes. Runs for forced hosts too."""


class JoinsGroups(AmendsClaims):
    @abc.abstractmethod
    def groups(self, search: Search) -> Sequence[Group]:
        """The groups that each of the request's instances becomes a member of."""

    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        return with_groups(claim, host, self.groups(search))


def with_groups(claim: Claim, host: HostState, groups: Sequence[Group]) -> Claim:
    group_ids = dict.fromkeys((*claim.group_ids, *(group.id for group in groups)))
    labelled = with_labels(claim, host, (group.scope for group in groups))
    return replace(labelled, group_ids=tuple(group_ids))


def with_labels(claim: Claim, host: HostState, keys: Iterable[str]) -> Claim:
    """These tell a worker that never hears from the node which domains the instance is in."""
    own = host.report.facts.labels
    labels = {key: own[key] for key in keys if key and key in own}
    return replace(claim, labels=claim.labels | labels) if labels else claim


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
