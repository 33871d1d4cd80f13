"""What the instances and free slots of a node would need if it failed."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from scheduler_worker.engine.booking import start_search
from scheduler_worker.engine.filters.rule_filter import RuleFilter
from scheduler_worker.engine.filters.rules import Apart, Division, Quorum, Rule, Together
from scheduler_worker.engine.guard import applicable
from scheduler_worker.engine.holds.checks import stack_rule
from scheduler_worker.model.errors import NoValidHost, SchedulerUnavailable
from scheduler_worker.model.groups import Group
from scheduler_worker.model.holds import Slot
from scheduler_worker.model.records import Claim
from scheduler_worker.model.report import HostReport, Instance
from scheduler_worker.model.spec import (
    Demand,
    Flavor,
    GranularDemand,
    ResourceGroup,
    ServerGroup,
    Spec,
)
from scheduler_worker.model.usage import Usage
from scheduler_worker.planning.failover.kinds import Judge, Kind, Kinds, Sample
from scheduler_worker.planning.moves.features import machine_of
from scheduler_worker.planning.moves.guests import server_group_of
from scheduler_worker.plugin import HostState, Mask
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.pools import sole_pools
from scheduler_worker.state.groups.members import MemberRecord


class Need(NamedTuple):
    """A kind. If `group_ids` is not empty, it is one instance, which hard rules tie to others."""

    kind: Kind
    group_ids: tuple[str, ...] = ()
    uuid: str = ""
    server_group: ServerGroup | None = None


class Ties(NamedTuple):
    """What the rules of an instance's groups allow."""

    allowed: Mask
    # If all its rules are plain limits, these are their divisions. Another member then matters to
    # a node only if it is in the same domain as that. Otherwise this is None.
    divisions: tuple[Division, ...] | None = None
    keeps_together: bool = True


class Census:
    """Finds needs in a cache."""

    def __init__(self, judge: Judge, cache: HostCache) -> None:
        self.kinds = Kinds(judge, cache)
        self._cache = cache
        self._last_place: tuple[HostReport | None, Hashable] = None, None
        self._rule_filters = [x for x in judge.engine.filters if isinstance(x, RuleFilter)]

    def home_of(self, uuid: str, now: float) -> HostState | None:
        """Returns the one node on which the instance counts: where it is going, or else runs."""
        cache = self._cache
        if len(nodes := cache.fleet.locate(uuid)) < 2:
            return next(iter(nodes), None)
        claimed_at = {x.node_key: x.created_at for x in cache.claims.unconfirmed([uuid])}
        return max(
            nodes,
            key=lambda x: (claimed_at.get(x.key, 0), cache.state_of(x, now) == "up", x.reported_at),
        )

    def _place_of(self, node: HostState) -> Hashable:
        """Returns all that matters of the node that an instance is on."""
        # A node's instances are asked about one after the other.
        if node.report is not self._last_place[0]:
            machine, has_cells = (
                machine_of(self._cache.fleet, node),
                bool(node.report.hardware.cells),
            )
            self._last_place = (
                node.report,
                (machine.cell, machine.hypervisor, machine.cpu.arch, has_cells, sole_pools(node)),
            )
        return self._last_place[1]

    def need_of(self, uuid: str, node: HostState, now: float) -> Need | None:
        """Returns None if the size of the instance is not known."""
        cache, listed = self._cache, node.listed.get(uuid)
        records: Sequence[MemberRecord | Slot] = cache.records_of(uuid)
        if not listed and (slot := cache.slots.get(uuid)):
            records = [slot]
        description: Instance | Spec | None = listed
        groups, rule_ids = list[Group](), tuple[str, ...]()
        if records:
            description = self._description(listed, records, node)
            groups = cache.groups.among({id: None for x in records for id in x.group_ids})
            rule_ids = tuple(sorted(x.id for x in groups if x.kind == "placement_rule"))
        if description is None:
            return None

        key = _words_of(description), self._place_of(node), rule_ids
        try:
            kind = self.kinds.by_description[key]
        except KeyError:
            kind = self.kinds.add(key, Sample(description, node, rule_ids, sole_pools(node)), now)
        if kind is None:
            return None
        if not (groups or (listed and listed.group)):
            return _untied(kind)
        group = server_group_of(listed, node, groups)
        group = group if group and group.policy and not group.policy.is_soft else None
        ids = [x.id for x in groups if x.kind != "server_group"] + ([group.id] if group else [])
        return Need(kind, tuple(sorted(ids)), uuid, group) if ids else _untied(kind)

    def _description(
        self, listed: Instance | None, records: Sequence[MemberRecord | Slot], node: HostState
    ) -> Instance | Spec | None:
        """A report knows more than a claim does, except that the instance is being resized."""
        if isinstance(slot := records[0], Slot):
            hold = self._cache.holds.get(slot.hold_id)
            return hold.member(slot.member).spec if hold else _spec_of(slot.usage)
        claims = [x for x in records if isinstance(x, Claim) and x.node_key == node.key]
        claim = max(claims, key=lambda claim: claim.created_at, default=None)
        if not (claim and claim.usage.resources):
            return listed
        if claim.is_confirmed and listed and listed.shape and listed.shape.spec:
            return listed
        return claim.spec or _spec_of(claim.usage)

    def ties(
        self, need: Need, fallbacks_of: Callable[[str], Iterable[HostState]], now: float
    ) -> Ties:
        """Asks the instance's rules where it may go.

        `fallbacks_of` gives, for a group, the nodes to which its other members would be evacuated.
        """
        cache = self._cache
        try:
            rules = self._rules(need, now)
        except (NoValidHost, SchedulerUnavailable):
            return Ties(cache.fleet.mask_of(()))
        allowed, slot = cache.fleet.everywhere(), cache.slots.get(need.uuid)
        for rule in rules:
            # Nova keeps such a member to the host of its group, even if it is the only one.
            if isinstance(rule, Together) and rule.domains.noun == "host":
                return Ties(cache.fleet.mask_of(()))
            # A rule leaves out the instance that it is asked about, but not a free slot.
            if slot and cache.slots.state_of(slot) == "free":
                rule.occupancy.add(list(cache.fleet.locate(slot.id)), -1)
            for node in fallbacks_of(rule.group_id):
                rule.occupancy.add([node])
            allowed &= rule.mask()
        are_limits = all(isinstance(x, Apart) and not isinstance(x, Quorum) for x in rules)
        divisions = tuple(rule.division for rule in rules) if are_limits else None
        return Ties(allowed, divisions, any(isinstance(rule, Together) for rule in rules))

    def _rules(self, need: Need, now: float) -> list[Rule]:
        # Without a scope of its own, the group goes by the one that is in force.
        group = need.server_group and replace(need.server_group, scope=None)
        request = replace(need.kind.request, instance_uuids=(need.uuid,), group=group)
        search = start_search(Draft(self._cache, now), request)
        steps = applicable(self._rule_filters, request)
        rules = [rule for step in steps for rule in step.make_rules(search)]
        stored = self._cache.groups.among(need.group_ids)
        return rules + [stack_rule(search, x) for x in stored if x.kind == "stack_rule"]


@functools.lru_cache(maxsize=1024)
def _untied(kind: Kind) -> Need:
    """The instances of a kind share one object, to save memory."""
    return Need(kind)


def _words_of(description: Instance | Spec) -> Hashable:
    """Returns a key that two descriptions share only if they are of one kind."""
    if isinstance(description, Spec):
        return msgspec.json.encode(description)
    mobility = description.mobility
    owner = description.project_id, description.flavor_id
    return description.shape, owner, mobility.features, mobility.tied_to_host


def _spec_of(usage: Usage) -> Spec:
    """This stands in for a request of which only the size has been stored."""
    return Spec(
        flavor=Flavor(usage.vcpus, usage.memory_mb, id=usage.flavor_id),
        demand=Demand(usage.resources),
        granular=GranularDemand((ResourceGroup(resources=usage.resources),)),
        hardware=usage.hardware,
        project_id=usage.project_id,
    )
