"""The roles that a built-in filter can have besides passing nodes. Each is a base class."""

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from msgspec.structs import replace

from scheduler_worker.model.groups import Group
from scheduler_worker.model.records import Claim
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Request, Search


class SteeringFilter(Filter):
    """The base of every role, so that a chain finds the steps that have any with one test."""


class SetsLimits(SteeringFilter):
    @abc.abstractmethod
    def limits(self, host: HostState, search: Search) -> dict[str, Any]:
        """Returns fields of `Limits` for a host that passed."""


class AmendsClaims(SteeringFilter):
    @abc.abstractmethod
    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        """Returns the claim of a pick with more in it, such as its slot.

        Runs for forced hosts too.
        """


class JoinsGroups(AmendsClaims):
    @abc.abstractmethod
    def groups(self, search: Search) -> Sequence[Group]:
        """The groups that each of the request's instances becomes a member of."""

    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        return with_groups(claim, host, self.groups(search))


def with_groups(claim: Claim, host: HostState, groups: Sequence[Group]) -> Claim:
    """Returns the claim as a member of the groups, with the host's labels for their scopes."""
    group_ids = dict.fromkeys((*claim.group_ids, *(group.id for group in groups)))
    labelled = with_labels(claim, host, (group.scope for group in groups))
    return replace(labelled, group_ids=tuple(group_ids))


def with_labels(claim: Claim, host: HostState, keys: Iterable[str]) -> Claim:
    """Copies these labels of the host into the claim.

    They tell a worker that has no report of the node which domains the instance is in.
    """
    own = host.report.facts.labels
    labels = {key: own[key] for key in keys if key and key in own}
    return replace(claim, labels=claim.labels | labels) if labels else claim


class VetoesAlternates(SteeringFilter):
    @abc.abstractmethod
    def allows_alternates(self, search: Search) -> bool:
        """Whether the picks may have alternates, which nobody claims and so might break a rule."""


class VetoesPicks(SteeringFilter):
    """For a verdict that costs too much to give on every node. It must be a chain's last step."""

    @abc.abstractmethod
    def try_pick(self, host: HostState, search: Search, claim: Callable[[], None]) -> Mask | None:
        """Calls `claim`, which adds the pick's claim to the draft, and judges the result.

        Returns None if the pick may stay. Otherwise it returns the nodes that it refuses, this one
        among them, and the caller must undo the claim.
        """


class PrefersNodes(SteeringFilter):
    # Steps are asked from the lowest number up, and each chooses among what the last has left.
    preference_order: ClassVar[int] = 0

    @abc.abstractmethod
    def preference(self, search: Search) -> Mask:
        """Returns the nodes to choose among, if any is a candidate.

        The other candidates are not refused, and may still take a later instance.
        """


class OpensReserve(PrefersNodes):
    """Lets a request use nodes that are otherwise closed, as a last resort."""

    preference_order = 1

    @abc.abstractmethod
    def reserve(self, search: Search) -> Mask:
        """Returns the nodes that may be used only if no other passes."""

    @abc.abstractmethod
    def wrap_step(self, step: Filter, request: Request) -> Filter:
        """Returns what to run in place of one of the request's steps.

        It is asked for forced hosts too.
        """

    def preference(self, search: Search) -> Mask:
        return ~self.reserve(search)


class Coupling:
    """A way in which a pick on one node can change another node's `capacity`.

    In both methods, `room` is how many instances each node could take by itself.
    """

    def total(self, room: Column) -> float | None:
        """Returns how many instances one request could place, or None if only trying can tell."""
        return None

    def route(self, room: Column) -> list[Mask] | None:
        """Where each of the first instances must go, if a pick can stand in a later one's way.

        Asked only after a dead end, with the picks undone.
        """
        return None


class CouplesNodes(SteeringFilter):
    @abc.abstractmethod
    def couplings(self, search: Search) -> Sequence[Coupling]:
        """Returns the couplings that apply at this point of the search."""
