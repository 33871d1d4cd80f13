"""The one way to move an instance in a draft: to a node that the scheduler would give it."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from oslo_config import cfg

from scheduler_worker.cache.draft import Draft
from scheduler_worker.engine.attempt import Attempt
from scheduler_worker.engine.driver import Driver
from scheduler_worker.engine.funnel import NO_HOSTS, Funnel
from scheduler_worker.engine.guard import passing
from scheduler_worker.engine.slots import in_the_way
from scheduler_worker.filters.numa import NUMATopologyFilter
from scheduler_worker.model.errors import (
    NoValidHost,
    SchedulerUnavailable,
    UnsupportedPolicyException,
)
from scheduler_worker.model.holds import kept_by
from scheduler_worker.planning.guests import Guest, Guests
from scheduler_worker.planning.migration import MigrationRules
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Request, Search

# Each says something of one instance. A plug-in that fails ends the whole plan.
_REFUSALS = NoValidHost, SchedulerUnavailable, UnsupportedPolicyException
_AFFINITIES = frozenset({"affinity", "aggregate-affinity"})


class Errand(NamedTuple):
    """A guest that has to go somewhere else."""

    guest: Guest
    reason: str
    within: Mask | None = None


class Move(NamedTuple):
    errand: Errand
    source: HostState | None
    target: HostState


class Mover:
    """A move is judged while its guest is still on the source, and is over before the next."""

    def __init__(
        self,
        driver: Driver,
        draft: Draft,
        guests: Guests,
        rules: MigrationRules,
        max_moves: float = math.inf,
    ) -> None:
        self.driver = driver
        self.draft = draft
        self.fleet = draft.cache.fleet
        self.guests = guests
        self.max_moves = max_moves
        self.moves: list[Move] = []
        # The nodes that may be given anything.
        self.open = self.fleet.is_up(draft.now)
        self._rules = rules
        self.funnel = functools.lru_cache(1024)(self._funnel)

    @property
    def moves_left(self) -> float:
        return self.max_moves - len(self.moves)

    def node_of(self, guest: Guest) -> HostState | None:
        return None if guest.is_new else next(iter(self.fleet.locate(guest.uuid)), None)

    def _funnel(self, guest: Guest) -> Funnel:
        self.driver.check_policy(guest.request)
        funnel = self.driver.funnel(guest.request)
        if guest.server and guest.server.is_in_cells:
            # It cannot start without its pages and pins, whether or not that filter is enabled.
            return funnel.including(NUMATopologyFilter(cfg.ConfigOpts()))
        return funnel

    def search(self, errand: Errand, ever: bool = False) -> Search:
        """Its candidates would take the guest now or, with `ever`, if others made room."""
        search = self.start(errand)
        try:
            for mask, _ in self._rules.limits(search, errand.guest, self.node_of(errand.guest)):
                search.candidates &= mask
            funnel = self.funnel(errand.guest)
            if ever:
                funnel.eligible(search)
                # While it is a member, no move brings its affinity group to a new domain.
                for step in () if errand.guest.is_new else funnel.steps:
                    if _AFFINITIES.intersection(step.policies):
                        search.candidates = passing(step, search)
            else:
                funnel.narrow(search)
                funnel.shortlist(search)
        except _REFUSALS:
            search.candidates = self.fleet.mask_of(())
        search.memo.clear()  # a cycle, whose columns would wait for the garbage collector
        return search

    def first_refusal(self, guest: Guest, node: HostState) -> Filter | None:
        """Of the steps whose verdict depends on what nodes hold."""
        search = self.start(Errand(guest, "", self.fleet.mask_of([node])))
        with contextlib.suppress(*_REFUSALS):
            steps = (step for step in self.funnel(guest).steps if not step.once_per_request)
            return next((step for step in steps if not passing(step, search).any()), None)
        return None

    def why_stuck(self, errand: Errand) -> str:
        if errand.guest.why_stuck:
            return errand.guest.why_stuck
        search = self.start(errand)
        if not search.candidates.any():
            return "no other host is up and may be used"
        try:
            for mask, need in self._rules.limits(search, errand.guest, self.node_of(errand.guest)):
                search.candidates &= mask
                if not search.candidates.any():
                    return f"it needs {need}"
            funnel = self.funnel(errand.guest)
            counts = funnel.narrow(search)
        except _REFUSALS as error:
            return str(error)
        if search.candidates.any():
            return (
                "the plan has as many moves as it may"
                if self.moves_left < 1
                else "the others of its group cannot follow"
            )
        refusal = str(funnel.refusal(counts, search, ()).refusal).removeprefix(NO_HOSTS).strip()
        rows = np.flatnonzero(~self.start(errand).candidates).tolist()
        closed = frozenset(self.fleet.nodes[row].key for row in rows)
        return refusal + self.holds_in_the_way(replace(errand.guest.request, refused_nodes=closed))

    def holds_in_the_way(self, request: Request) -> str:
        names = in_the_way(self.driver, self.draft, request)
        return f" {kept_by(names)}" if names else ""

    def weights(self, search: Search) -> Column:
        """What the weighers make of each candidate."""
        return sum(self.driver.shares(search).values(), np.zeros(search.candidates.sum()))

    def move(self, errand: Errand, target: HostState) -> None:
        """The target must be a candidate of the errand's search."""
        guest, source = errand.guest, self.node_of(errand.guest)
        attempt = Attempt(self.draft, guest.request)
        search = self.driver.search(attempt)
        self.draft.add(
            [self.funnel(guest).amend(attempt.claim_for(guest.uuid, target), target, search)]
        )
        if source:
            self.draft.lift(guest.uuid, source, guest.request)
        self.moves.append(Move(errand, source, target))

    def repeat(self, moves: Iterable[Move]) -> None:
        """Make for good the moves of a trial that began where the draft is now."""
        for errand, _, target in moves:
            self.move(errand, target)

    @contextlib.contextmanager
    def trial(self) -> Iterator["Trial"]:
        """Moves are undone at the end, and nodes opened again, unless the trial is kept."""
        trial, savepoint, was_open = Trial(self.moves), self.draft.savepoint(), self.open
        try:
            yield trial
        finally:
            trial.moves = self.moves[trial.start :]
            self.open = was_open
            if not trial.is_kept:
                self.draft.roll_back(savepoint)
                del self.moves[trial.start :]

    def start(self, errand: Errand) -> Search:
        """A search that no step has narrowed yet."""
        search = self.driver.search(Attempt(self.draft, errand.guest.request))
        search.candidates &= self.open if errand.within is None else self.open & errand.within
        if source := self.node_of(errand.guest):
            search.candidates[[node.row for node in self.fleet.nodes_of(source.host)]] = False
        return search


class Trial:
    def __init__(self, earlier: list[Move]) -> None:
        self.start = len(earlier)
        self.is_kept = False
        # Once it is over, the moves that it made.
        self.moves: list[Move] = []


def cost(moves: list[Move]) -> tuple[int, int]:
    """A calm plan has the fewest moves, and then moves the least RAM."""
    return len(moves), sum(move.errand.guest.ram for move in moves)
