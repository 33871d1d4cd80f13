"""Moves one instance at a time in a draft, to a node that the scheduler would give it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import replace
from oslo_config import cfg

from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filter_chain import FilterChain
from scheduler_worker.engine.filters.destination import NovaCellCheck
from scheduler_worker.engine.filters.numa import NUMATopologyFilter
from scheduler_worker.engine.filters.rules import Division
from scheduler_worker.engine.filters.where import nodes_where
from scheduler_worker.engine.guard import passing
from scheduler_worker.model.errors import (
    NoValidHost,
    SchedulerUnavailable,
    UnsupportedPolicyException,
)
from scheduler_worker.model.holds import kept_by
from scheduler_worker.model.policies import Policy
from scheduler_worker.planning.explain.cause import why_none_passes
from scheduler_worker.planning.failover.check import FailoverCheck
from scheduler_worker.planning.holds.in_the_way import holds_in_the_way
from scheduler_worker.planning.moves.guests import Guest, Guests
from scheduler_worker.planning.moves.migration import MigrationRules, Requirement
from scheduler_worker.planning.moves.obstacles import how_to_evacuate, how_to_leave_affinity
from scheduler_worker.planning.moves.restrictions import FillCheck, Restrictions
from scheduler_worker.planning.moves.soft_rules import has_soft_rule, soft_penalties
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Request, Search
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.pools import pool_ids
from scheduler_worker.state.topology.occupancy import Locator

# These errors concern one instance, so the plan goes on without it. Any other error, such as that
# of a plug-in that fails, ends the whole plan.
_REFUSALS = NoValidHost, SchedulerUnavailable, UnsupportedPolicyException
_AFFINITIES = frozenset({Policy.AFFINITY, Policy.AGGREGATE_AFFINITY})


class MoveRequest(NamedTuple):
    """Asks for a guest to be moved to another host."""

    guest: Guest
    # The plan shows this to the operator, beside the move.
    reason: str
    # If this is given, the target must be one of these nodes. The mask stays the same as nodes
    # fill, so a goal that limits what a node may hold must make one request at a time.
    within: Mask | None = None
    # This guest may leave its availability zone, even in a plan in which no other may.
    crosses_zones: bool = False


class Move(NamedTuple):
    """A move that has been made in the draft."""

    request: MoveRequest
    # This is None for a guest that is yet to be built.
    source: HostState | None
    target: HostState
    # The move adds this much to its guest's soft penalty. The figure is negative if it helps.
    penalty: float
    # Rolling the draft back to this savepoint undoes the move, and all later ones.
    savepoint: int

    @property
    def guest(self) -> Guest:
        return self.request.guest


class _Limits(NamedTuple):
    """What a mover may do. `Mover` has a property for each field, which describes it."""

    usable: Mask
    max_moves: float
    crosses_zones: bool
    spared: frozenset[Guest]
    ranks: Column | None
    max_load: float


class Mover:
    """Finds targets for guests, makes moves in a draft, and keeps the list of those moves.

    A target is checked while the guest is still on its source, as Nova does it. Each move is
    complete before the next is considered.
    """

    def __init__(
        self,
        engine: Engine,
        draft: Draft,
        guests: Guests,
        rules: MigrationRules,
        by_aggregate: Division,
        restrictions: Restrictions,
    ) -> None:
        self.engine = engine
        self.draft = draft
        self.fleet = draft.cache.fleet
        self.guests = guests
        self.moves: list[Move] = []
        self.has_zones = len(self.fleet.by_zones.values) > 1
        states = ((n, draft.cache.state_of(n, draft.now)) for n in self.fleet.nodes)
        # This has the state of each node that is "down" or "stale".
        self.outages = {node: state for node, state in states if state in ("down", "stale")}
        self.has_known_load = self.fleet.loads.are_known(self.fleet.settings.load, draft.now)
        self.knows_load = bool(self.has_known_load.any())
        # The goal is about these nodes. They are all the nodes, unless the operator gave --where.
        self.scope = nodes_where(self.fleet, restrictions.where)
        self._restrictions = restrictions
        self._limits = _Limits(
            self.fleet.is_up(draft.now),
            restrictions.max_moves,
            restrictions.crosses_zones,
            frozenset(),
            None,
            math.inf,
        )
        self._settled_moves = 0
        self._rules = rules
        self._by_aggregate = by_aggregate
        self._failover = FailoverCheck.of(engine)
        # This is the room that is kept for a failure, if `[failover] scope` is set.
        self.reserve = self._failover.reserve_in(draft.cache) if self._failover else None
        # If this is true, no move may add to a shortfall of the reserve. The scheduler allows that.
        self.spares_reserve = False
        self._heeds_reserve = True
        # This is true once a move has been left out for the sake of the reserve.
        self.has_met_reserve = False
        self._chains: dict[Hashable, FilterChain] = {}

    # The limits of the plan

    @property
    def nodes_in_scope(self) -> list[HostState]:
        return self.nodes_in(self.scope)

    def nodes_in(self, mask: Mask) -> list[HostState]:
        return [self.fleet.nodes[row] for row in np.flatnonzero(mask).tolist()]

    @property
    def usable(self) -> Mask:
        """The nodes that guests may be moved to. At first, these are all that are up."""
        return self._limits.usable

    @property
    def max_moves(self) -> float:
        return self._limits.max_moves

    @property
    def moves_left(self) -> float:
        return self.max_moves - self._settled_moves - len(self.moves)

    @property
    def crosses_zones(self) -> bool:
        """Whether a guest that asked for no availability zone may leave the one that it is in."""
        return self._limits.crosses_zones

    @property
    def spared(self) -> frozenset[Guest]:
        """The guests that are left in place, to see whether the goal can do without moving them."""
        return self._limits.spared

    @property
    def ranks(self) -> Column | None:
        """If this is set, a guest goes to a node of the highest rank that suits it."""
        return self._limits.ranks

    @property
    def max_load(self) -> float:
        """No move takes a target's expected load beyond this share."""
        return self._limits.max_load

    @contextlib.contextmanager
    def with_limits(
        self,
        *,
        usable: Mask | None = None,
        max_moves: float | None = None,
        crosses_zones: bool | None = None,
        spared: frozenset[Guest] | None = None,
        ranks: Column | None = None,
        max_load: float | None = None,
    ) -> Iterator[None]:
        """Replaces the given limits until the block ends. Moves made in the block stay."""
        outer = self._limits
        self._limits = _Limits(
            outer.usable if usable is None else usable,
            outer.max_moves if max_moves is None else max_moves,
            outer.crosses_zones if crosses_zones is None else crosses_zones,
            outer.spared if spared is None else spared,
            outer.ranks if ranks is None else ranks,
            outer.max_load if max_load is None else max_load,
        )
        try:
            yield
        finally:
            self._limits = outer

    def withholding(self, nodes: Callable[[], Mask]) -> contextlib.AbstractContextManager[None]:
        """Within the block, the reserve takes the nodes that the function returns for disabled."""
        return self.reserve.withholding(nodes) if self.reserve else contextlib.nullcontext()

    @contextlib.contextmanager
    def ignoring_reserve(self) -> Iterator[None]:
        """Within the block, moves may take the reserve, as they may while it is short."""
        outer, self._heeds_reserve = self._heeds_reserve, False
        try:
            yield
        finally:
            self._heeds_reserve = outer

    # Finding a target

    def node_of(self, guest: Guest) -> HostState | None:
        return None if guest.is_new else next(iter(self.fleet.locate(guest.uuid)), None)

    def reachable_from(self, node: HostState) -> Mask:
        """Returns the nodes to which the zones might let some guest of this node move."""
        if self.crosses_zones:
            return self.fleet.everywhere()
        zones = node.zones
        return self.fleet.by_zones.judge(("any of", zones), lambda theirs: bool(zones & theirs))

    def own_zone(self, request: Request, source: HostState) -> Mask:
        """Returns the nodes to which an instance on `source` can move without leaving its zone."""
        zones = zones_of(request, source)
        return self.fleet.by_zones.judge(("all of", zones), zones.issubset)

    def loads_with(self, guest: Guest) -> Column:
        """Returns the load that each node would have with the guest, as far as that is known."""
        cpus = self.draft.cache.loads.expected_cpus(guest.uuid, guest.request)
        return self.fleet.loads.with_more(cpus)

    def chain(self, guest: Guest) -> FilterChain:
        """Returns the checks and filters that the guest's target must pass."""
        if (chain := self._chains.get(guest.placement_key)) is None:
            chain = self._chains[guest.placement_key] = self._build_chain(guest)
        return chain

    def _build_chain(self, guest: Guest) -> FilterChain:
        self.engine.driver.check_policy(guest.request)
        chain = self.engine.chain(self.engine.search(self.draft, guest.request))
        if check := self._failover:
            # A plan has its own order of preferences, and `survive` asks only whether guests fit.
            others = [step for step in chain.preference_filters if step is not check]
            chain = dataclasses.replace(chain, preference_filters=others)
            if guest.is_new and guest.move_kind == "evacuate":
                chain = chain.without(check)
        if guest.server and guest.server.has_numa_cells:
            # The guest cannot start without its huge pages and pinned CPUs, so these are checked
            # even if the filter is not enabled.
            chain = chain.including(NUMATopologyFilter(cfg.ConfigOpts()))
        if self._restrictions.max_fill < 1 and not guest.is_new:
            chain = chain.including(FillCheck(self._restrictions.max_fill, chain.steps))
        return chain

    def new_search(self, move_request: MoveRequest) -> Search:
        """Returns a search of the usable nodes of other hosts, which no filter has narrowed yet."""
        guest, within = move_request.guest, move_request.within
        search = self.engine.search(self.draft, guest.request)
        search.candidates &= self.usable if within is None else self.usable & within
        if source := self.node_of(guest):
            search.candidates[[node.row for node in self.fleet.nodes_of(source.host)]] = False
        return search

    def search(self, move_request: MoveRequest, if_cleared: bool = False) -> Search:
        """Returns a search whose candidates would take the guest now.

        With `if_cleared`, they are the nodes that might take it if other guests made room.
        """
        search, guest = self.new_search(move_request), move_request.guest
        try:
            for mask, _ in self._requirements(move_request, search):
                search.candidates &= mask
            self._narrow_by_load(guest, search)
            chain = self.chain(guest)
            if if_cleared:
                chain.eligible(search)
                # An affinity group cannot enter a new domain while this member is in the old one,
                # so moving other guests would not get past these steps.
                for step in () if guest.is_new else chain.steps:
                    if _AFFINITIES.intersection(step.policies):
                        search.candidates = passing(step, search)
            else:
                chain.narrow(search)
                chain.shortlist(search)
        except _REFUSALS:
            search.candidates = self.fleet.mask_of(())
        # The memo refers back to the search, and that cycle would keep large arrays in memory.
        search.memo.clear()
        return search

    def _requirements(self, move_request: MoveRequest, search: Search) -> Iterator[Requirement]:
        """Yields what a move requires of its target, beyond what the scheduler checks."""
        guest, source = move_request.guest, self.node_of(move_request.guest)
        may_cross = self.crosses_zones or move_request.crosses_zones
        if source and self.has_zones and not may_cross and guest.move_kind != "evacuate":
            zones = " and ".join(sorted(zones_of(guest.request, source)))
            yield self.own_zone(guest.request, source), f"another host in zone {zones}"
        yield from self._rules.requirements(search, guest, source)

    def _narrow_by_load(self, guest: Guest, search: Search) -> None:
        if self.knows_load and self.max_load < math.inf:
            search.candidates = search.candidates & (self.loads_with(guest) <= self.max_load)

    def narrow_for_reserve(self, guest: Guest, search: Search) -> None:
        """Keeps the candidates that the scheduler would prefer for the sake of the reserve."""
        if np.count_nonzero(search.candidates) > 1 and (check := self._reserve_check(guest)):
            preferred = search.candidates & check.preference(search)
            search.candidates = preferred if preferred.any() else search.candidates
            search.memo.clear()

    def _reserve_check(self, guest: Guest) -> FailoverCheck | None:
        is_heeded = self._failover and self._heeds_reserve and self.chain(guest).vetoer
        return self._failover if is_heeded else None

    def soft_penalties(self, guest: Guest) -> Column:
        """Returns the soft penalty that the guest would have on each node."""
        if has_soft_rule(guest.request):
            # If the request is refused, no node takes the guest, so its penalties do not matter.
            with contextlib.suppress(*_REFUSALS):
                search = self.engine.search(self.draft, guest.request)
                return soft_penalties(search, self._by_aggregate)
        return np.zeros(len(self.fleet))

    # Saying why there is no target

    def why_immovable(self, guest: Guest) -> str:
        """Returns why the guest cannot move, however much room there is, or "" if it can."""
        if guest in self.spared:
            return "it is spared for the sake of its group"
        if guest.project in self._restrictions.excluded_projects:
            return "its project is excluded by --exclude-project"
        if reason := self._restrictions.setbacks.given_up.get(guest.uuid):
            return reason
        node = self.node_of(guest) if self.outages and guest.move_kind != "evacuate" else None
        if node is None or node not in self.outages:
            return guest.why_stuck
        if self.outages[node] == "stale":
            return f"there is no recent news of its host {node.host}"
        if guest.server and (obstacle := self.guests.to_evacuate(guest).why_stuck):
            return f"its host {node.host} is down, and {obstacle}"
        return f"its host {node.host} is down: {how_to_evacuate(node.host)}"

    def is_worth_waiting_for(self, guest: Guest) -> bool:
        """Tells whether the guest cannot move now, only for a reason that will end by itself."""
        return guest.is_busy and self.why_immovable(guest) == guest.why_stuck

    def first_refusal(self, guest: Guest, node: HostState) -> Filter | None:
        """Returns the first step that refuses the node, of those that other moves could satisfy."""
        search = self.new_search(MoveRequest(guest, "", self.fleet.mask_of([node])))
        with contextlib.suppress(*_REFUSALS):
            steps = (step for step in self.chain(guest).steps if not step.once_per_request)
            return next((step for step in steps if not passing(step, search).any()), None)
        return None

    def why_stuck(self, move_request: MoveRequest) -> str:
        """Tells the operator why a move that the plan needs was not made."""
        guest = move_request.guest
        if reason := self.why_immovable(guest):
            return reason
        search = self.new_search(move_request)
        if not search.candidates.any():
            return "no other host is up and may be used"
        try:
            for mask, need in self._requirements(move_request, search):
                search.candidates &= mask
                if not search.candidates.any():
                    return f"it needs {need}"
            chain, allowed = self.chain(guest), search.candidates.copy()
            counts = chain.narrow(search)
        except _REFUSALS as error:
            return str(error)
        if search.candidates.any():
            self._narrow_by_load(guest, search)
            if not search.candidates.any():
                return (
                    f"it needs a host that stays at or under {self.max_load * 100:g}% CPU with it"
                )
            if self.moves_left < 1:
                return "the plan has as many moves as it may"
            with self.trial():
                if not self.move(move_request, next(search.candidate_hosts())):
                    return "it would take room that is kept for a failure"
            return "the others of its group cannot follow"
        culprit = chain.step_named(counts[-1].name)
        if isinstance(culprit, NovaCellCheck) and not guest.is_new:
            return (
                "no other host that it may use is up in its Nova cell, and Nova does not migrate "
                "between cells"
            )
        search.candidates = allowed.copy()
        cause = why_none_passes(culprit, chain, search)
        group = guest.request.group
        if group and _AFFINITIES.intersection(culprit.policies) and not guest.is_new:
            members = {*Locator(self.draft.cache).members(group), guest.uuid}
            return f"{cause} {how_to_leave_affinity(guest.move_kind, group.id, members)}"
        rows = np.flatnonzero(~allowed).tolist()
        excluded = frozenset(self.fleet.nodes[row].key for row in rows)
        return cause + self.holds_in_the_way(replace(guest.request, refused_nodes=excluded))

    def holds_in_the_way(self, request: Request) -> str:
        """Returns a sentence to append, which names the holds that keep the request out, or ""."""
        names = holds_in_the_way(self.engine, self.draft, request)
        return f" {kept_by(names)}" if names else ""

    # Making and undoing moves

    def move(self, move_request: MoveRequest, target: HostState, is_checked: bool = False) -> bool:
        """Moves the guest to a target from `search`, unless that would spend the reserve.

        Tells whether it did. A move that `is_checked` has been made before, and is always made.
        """
        guest, source = move_request.guest, self.node_of(move_request.guest)
        savepoint, penalty = self.draft.savepoint(), 0.0
        if has_soft_rule(guest.request):
            penalties = self.soft_penalties(guest)
            penalty = penalties[target.row] - (penalties[source.row] if source else 0)
        search, chain = self.engine.search(self.draft, guest.request), self.chain(guest)
        booking = Booking(self.draft, guest.request)
        claim = chain.amend(booking.claim_for(guest.uuid, target), target, search)
        place = functools.partial(booking.place, [claim], chain.groups(search))
        if is_checked or not (check := self._reserve_check(guest)):
            place()
        elif check.try_pick(target, search, place, self.spares_reserve) is not None:
            self.draft.roll_back(savepoint)
            self.has_met_reserve = True
            return False
        # After its first move a guest has only a claim, whose room `lift` gives back.
        is_first_move = source is None or guest.uuid in source.listed
        if guest.home and is_first_move and _frees_pools(guest, guest.home, target):
            self.draft.free_pools(guest.home, guest.request)
        if source:
            self.draft.lift(guest.uuid, source, guest.request)
        self.moves.append(Move(move_request, source, target, penalty, savepoint))
        return True

    def replay(self, moves: Iterable[Move]) -> None:
        """Makes undone moves again. The draft must be as it was before they were first made."""
        for move in moves:
            self.move(move.request, move.target, is_checked=True)

    def undo_from(self, index: int) -> list[Move]:
        """Undoes the move at this index of `moves` and all later ones, and returns them."""
        undone = self.moves[index:]
        self.draft.roll_back(undone[0].savepoint)
        del self.moves[index:]
        return undone

    def settle(self) -> None:
        """Empties the list of moves and leaves them made, so that the next ones are a new plan."""
        self._settled_moves += len(self.moves)
        self.moves.clear()

    def trial(self) -> "Trial":
        """Use this in a `with` statement. What the block does is undone, unless it calls `keep`."""
        return Trial(self.draft, self.moves)


class Trial:
    """A savepoint of the draft, together with the length that the list of moves had then."""

    def __init__(self, draft: Draft, all_moves: list[Move]) -> None:
        self._draft, self._savepoint = draft, draft.savepoint()
        self._all_moves = all_moves
        # The trial's first move has this index in the mover's list.
        self.start = len(all_moves)
        self._is_kept = False
        self._final_moves: list[Move] | None = None

    @property
    def moves(self) -> list[Move]:
        """The moves that the trial has made. They can still be read after they are undone."""
        return self._all_moves[self.start :] if self._final_moves is None else self._final_moves

    def keep(self) -> None:
        self._is_kept = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._final_moves = self.moves
        if not self._is_kept:
            self._draft.roll_back(self._savepoint)
            del self._all_moves[self.start :]


def zones_of(request: Request, node: HostState) -> frozenset[str]:
    """Returns the zones that an instance on this node is in.

    A node may be in several zones. Its instance is then in all of them, unless it asked for one.
    """
    zones, asked = node.zones, request.availability_zone
    return frozenset([asked]) if asked and asked in zones else zones


def groups_of(guest: Guest) -> list[str]:
    """Returns the ids of the guest's server group and of its stack's rules."""
    group, terms = guest.request.group, guest.request.hold_terms
    stack = [each.id for link in terms.links.values() for each in link.groups] if terms else []
    return [group.id, *stack] if group else stack


def total_penalty(moves: Iterable[Move]) -> float:
    return round(sum(move.penalty for move in moves), 6)


def cost(moves: list[Move]) -> tuple[int, float, int]:
    """Returns a key that sorts plans by number of moves, then soft penalty, then RAM moved."""
    return len(moves), max(total_penalty(moves), 0), sum(move.guest.ram for move in moves)


def _frees_pools(guest: Guest, home: HostState, target: HostState) -> bool:
    """A server that is evacuated out of a pool leaves its disk there until its old host is back."""
    return guest.move_kind != "evacuate" or set(pool_ids(home)) <= set(pool_ids(target))
