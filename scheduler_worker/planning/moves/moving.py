"""The one way to move an instance in a draft: to a node that the scheduler would give it."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from oslo_config import cfg

from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filter_chain import FilterChain
from scheduler_worker.engine.filters.numa import NUMATopologyFilter
from scheduler_worker.engine.filters.rules import Division
from scheduler_worker.engine.guard import passing
from scheduler_worker.model.errors import (
    NoValidHost,
    SchedulerUnavailable,
    UnsupportedPolicyException,
)
from scheduler_worker.model.holds import kept_by
from scheduler_worker.model.policies import Policy
from scheduler_worker.planning.holds.in_the_way import holds_in_the_way
from scheduler_worker.planning.moves.guests import Guest, Guests
from scheduler_worker.planning.moves.migration import MigrationRules
from scheduler_worker.planning.moves.obstacles import how_to_evacuate
from scheduler_worker.planning.moves.soft_rules import has_soft_rule, strain
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Request, Search
from scheduler_worker.state.draft import Draft

# Each says something of one instance. A plug-in that fails ends the whole plan.
_REFUSALS = NoValidHost, SchedulerUnavailable, UnsupportedPolicyException
_AFFINITIES = frozenset({Policy.AFFINITY, Policy.AGGREGATE_AFFINITY})


class MoveRequest(NamedTuple):
    """A guest that has to go somewhere else."""

    guest: Guest
    reason: str
    within: Mask | None = None
    # It may leave its availability zone, even in a plan in which no other may.
    crosses_zones: bool = False


class Move(NamedTuple):
    wanted: MoveRequest
    source: HostState | None
    target: HostState
    # By how much it adds to the strain on its guest's soft group policy. Negative if it eases it.
    harm: float
    # Where the draft stood before it.
    savepoint: int


class Mover:
    """A move is judged while its guest is still on the source, and is over before the next."""

    def __init__(
        self,
        engine: Engine,
        draft: Draft,
        guests: Guests,
        rules: MigrationRules,
        by_aggregate: Division,
        max_moves: float = math.inf,
    ) -> None:
        self.engine = engine
        self.draft = draft
        self.fleet = draft.cache.fleet
        self.guests = guests
        self.max_moves = max_moves
        self.moves: list[Move] = []
        # The nodes that may be given anything.
        self.open = self.fleet.is_up(draft.now)
        self.has_zones = len(self.fleet.by_zones.values) > 1
        self.crosses_zones = False
        # Guests that are left where they are, to see whether the goal can do without moving them.
        self.spared: set[Guest] = set()
        states = ((n, draft.cache.state_of(n, draft.now)) for n in self.fleet.nodes)
        # The nodes that are "down" or "stale".
        self.outages = {node: state for node, state in states if state in ("down", "stale")}
        self._rules = rules
        self._by_aggregate = by_aggregate
        self.chain = functools.lru_cache(1024)(self._chain)

    @property
    def moves_left(self) -> float:
        return self.max_moves - len(self.moves)

    def node_of(self, guest: Guest) -> HostState | None:
        return None if guest.is_new else next(iter(self.fleet.locate(guest.uuid)), None)

    def why_fixed(self, guest: Guest) -> str:
        """Why it can go nowhere, whatever room there is. Empty if it can move."""
        if guest in self.spared:
            return "it is spared for the sake of its group"
        node = self.node_of(guest) if self.outages and guest.move_kind != "evacuate" else None
        if node is None or node not in self.outages:
            return guest.why_stuck
        if self.outages[node] == "stale":
            return f"there is no recent news of its host {node.host}"
        if guest.server and (obstacle := self.guests.to_evacuate(guest).why_stuck):
            return f"its host {node.host} is down, and {obstacle}"
        return f"its host {node.host} is down: {how_to_evacuate(guest.uuid)}"

    def reach(self, node: HostState) -> Mask:
        """The nodes that the zones let any guest of this one go to."""
        if self.crosses_zones:
            return self.fleet.everywhere()
        zones = node.zones
        return self.fleet.by_zones.judge(("any of", zones), lambda theirs: bool(zones & theirs))

    def own_zone(self, request: Request, source: HostState) -> Mask:
        """The nodes to which an instance of the source can go, and stay in its zone."""
        zones = zones_of(request, source)
        return self.fleet.by_zones.judge(("all of", zones), zones.issubset)

    def _limits(self, wanted: MoveRequest, search: Search) -> Iterator[tuple[Mask, str]]:
        """What holds for a move beyond what the scheduler checks, and how to ask for it."""
        guest, source = wanted.guest, self.node_of(wanted.guest)
        may_cross = self.crosses_zones or wanted.crosses_zones or guest.move_kind == "evacuate"
        if source and self.has_zones and not may_cross:
            yield self.own_zone(guest.request, source), "another host in the zone that it is in"
        yield from self._rules.limits(search, guest, source)

    def _chain(self, guest: Guest) -> FilterChain:
        self.engine.driver.check_policy(guest.request)
        chain = self.engine.driver.chain(guest.request)
        if guest.server and guest.server.is_in_cells:
            # It cannot start without its pages and pins, whether or not that filter is enabled.
            return chain.including(NUMATopologyFilter(cfg.ConfigOpts()))
        return chain

    def search(self, wanted: MoveRequest, ever: bool = False) -> Search:
        """Its candidates would take the guest now or, with `ever`, if others made room."""
        search = self.start(wanted)
        try:
            for mask, _ in self._limits(wanted, search):
                search.candidates &= mask
            chain = self.chain(wanted.guest)
            if ever:
                chain.eligible(search)
                # While it is a member, no move brings its affinity group to a new domain.
                for step in () if wanted.guest.is_new else chain.steps:
                    if _AFFINITIES.intersection(step.policies):
                        search.candidates = passing(step, search)
            else:
                chain.narrow(search)
                chain.shortlist(search)
        except _REFUSALS:
            search.candidates = self.fleet.mask_of(())
        search.memo.clear()  # a cycle, whose columns would wait for the garbage collector
        return search

    def first_refusal(self, guest: Guest, node: HostState) -> Filter | None:
        """Of the steps whose verdict depends on what nodes hold."""
        search = self.start(MoveRequest(guest, "", self.fleet.mask_of([node])))
        with contextlib.suppress(*_REFUSALS):
            steps = (step for step in self.chain(guest).steps if not step.once_per_request)
            return next((step for step in steps if not passing(step, search).any()), None)
        return None

    def why_stuck(self, wanted: MoveRequest) -> str:
        if reason := self.why_fixed(wanted.guest):
            return reason
        search = self.start(wanted)
        if not search.candidates.any():
            return "no other host is up and may be used"
        try:
            for mask, need in self._limits(wanted, search):
                search.candidates &= mask
                if not search.candidates.any():
                    return f"it needs {need}"
            chain, allowed = self.chain(wanted.guest), search.candidates.copy()
            counts = chain.narrow(search)
        except _REFUSALS as error:
            return str(error)
        if search.candidates.any():
            return (
                "the plan has as many moves as it may"
                if self.moves_left < 1
                else "the others of its group cannot follow"
            )
        cause = chain.refusal(counts, search).in_words(with_preamble=False)
        rows = np.flatnonzero(~allowed).tolist()
        closed = frozenset(self.fleet.nodes[row].key for row in rows)
        return cause + self.holds_in_the_way(replace(wanted.guest.request, refused_nodes=closed))

    def holds_in_the_way(self, request: Request) -> str:
        names = holds_in_the_way(self.engine, self.draft, request)
        return f" {kept_by(names)}" if names else ""

    def strain(self, guest: Guest) -> Column:
        """For each node, how much its soft group policy would object to the guest being there."""
        if has_soft_rule(guest.request):
            with contextlib.suppress(*_REFUSALS):  # then no node takes it in any case
                return strain(self.engine.search(self.draft, guest.request), self._by_aggregate)
        return np.zeros(len(self.fleet))

    def move(self, wanted: MoveRequest, target: HostState) -> None:
        """The target must be a candidate of the wanted's search."""
        guest, source = wanted.guest, self.node_of(wanted.guest)
        savepoint, harm = self.draft.savepoint(), 0.0
        if has_soft_rule(guest.request):
            strain = self.strain(guest)
            harm = strain[target.row] - (strain[source.row] if source else 0)
        booking = Booking(self.draft, guest.request)
        search = booking.search()
        chain = self.chain(guest)
        claim = chain.amend(booking.claim_for(guest.uuid, target), target, search)
        booking.place([claim], chain.groups(search))
        if source:
            self.draft.lift(guest.uuid, source, guest.request)
        self.moves.append(Move(wanted, source, target, harm, savepoint))

    def repeat(self, moves: Iterable[Move]) -> None:
        """Make for good the moves of a trial that began where the draft is now."""
        for move in moves:
            self.move(move.wanted, move.target)

    def take_back(self, start: int) -> list[Move]:
        """Undoes the moves from this place in the plan on, and returns them."""
        moves = self.moves[start:]
        self.draft.roll_back(moves[0].savepoint)
        del self.moves[start:]
        return moves

    @contextlib.contextmanager
    def trial(self) -> Iterator["Trial"]:
        """At the end the mover's limits are as they were. Its moves are undone, unless kept."""
        trial, savepoint = Trial(self.moves), self.draft.savepoint()
        limits = self.open, self.max_moves, self.crosses_zones
        try:
            yield trial
        finally:
            trial.moves = self.moves[trial.start :]
            self.open, self.max_moves, self.crosses_zones = limits
            if not trial.is_kept:
                self.draft.roll_back(savepoint)
                del self.moves[trial.start :]

    def start(self, wanted: MoveRequest) -> Search:
        """A search that no step has narrowed yet."""
        search = self.engine.search(self.draft, wanted.guest.request)
        search.candidates &= self.open if wanted.within is None else self.open & wanted.within
        if source := self.node_of(wanted.guest):
            search.candidates[[node.row for node in self.fleet.nodes_of(source.host)]] = False
        return search


class Trial:
    def __init__(self, earlier: list[Move]) -> None:
        self.start = len(earlier)
        self.is_kept = False
        # Once it is over, the moves that it made.
        self.moves: list[Move] = []


def zones_of(request: Request, node: HostState) -> frozenset[str]:
    """A node may be in several zones. Its instance is then in all, unless it asked for one."""
    zones, asked = node.zones, request.availability_zone
    return frozenset([asked]) if asked and asked in zones else zones


def groups_of(guest: Guest) -> list[str]:
    """The ids of its server group, and of the rules of its stack."""
    group, terms = guest.request.group, guest.request.hold_terms
    stack = [each.id for link in terms.links.values() for each in link.groups] if terms else []
    return [group.id, *stack] if group else stack


def harm(moves: Iterable[Move]) -> float:
    return round(sum(move.harm for move in moves), 6)


def cost(moves: list[Move]) -> tuple[int, float, int]:
    """A calm plan has the fewest moves, then breaks the fewest soft rules, then moves least RAM."""
    return len(moves), max(harm(moves), 0), sum(move.wanted.guest.ram for move in moves)
