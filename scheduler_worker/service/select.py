"""The path of a call to `select_destinations`, from its request to its decision.

Start at `Selector.select`. Each step calls the one below it, and the last hands over to
`PlacementClaims.select` or, where there is no Placement, straight to `Scheduler.select`.
"""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from scheduler_worker.bus.rpc import arrival
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.errors import (
    InvalidRequest,
    NoValidHost,
    SchedulerUnavailable,
    outcome_of,
    result_of,
)
from scheduler_worker.model.holds import HOLD_HINT
from scheduler_worker.model.request import Request
from scheduler_worker.service.holds.upkeep import HoldUpkeep
from scheduler_worker.service.observers import Observers
from scheduler_worker.service.scheduler import Scheduler

if TYPE_CHECKING:  # Importing it needs keystoneauth, which a worker without Placement may lack.
    from scheduler_worker.service.nova.claims import PlacementClaims

# After waiting so long for fresh aggregates, a call goes by those that the cache has.
_AGGREGATES_WAIT_SECONDS = 5.0
# How often a request is tried again when its hold has changed since it was refused.
_TRIES_IN_HOLD = 3


@dataclasses.dataclass(frozen=True)
class Selector:
    """Any thread may call it. A reload makes a new one."""

    scheduler: Scheduler
    holds: HoldUpkeep
    observers: Observers
    # None unless claims are to be allocated in Placement too.
    placement: "PlacementClaims | None" = None
    # A shadow decides only on its copies of Nova's calls, and turns its own callers away.
    is_shadow: bool = False

    def select(self, request: Request) -> Decision:
        """Choose and claim a node for each of the request's instances, or raise NoValidHost."""
        if self.is_shadow:
            raise InvalidRequest(
                "This worker is a shadow, so it places nothing. Ask it to explain instead."
            )
        started = time.perf_counter()
        request = self.observers.before_decision(request)
        outcome = outcome_of(self._claim_with_fresh_hosts, request)
        self.observers.after_decision(request, outcome, time.perf_counter() - started)
        return result_of(outcome)

    def select_many(self, requests: Sequence[Request]) -> list[Decision | Exception]:
        """The result or the error of `select` for each request, in order."""
        if self.is_shadow or self.placement or self.scheduler.bridges.are_expected:
            # Each request may have to wait for Nova, so they cannot share a transaction.
            return [outcome_of(self.select, request) for request in requests]
        started = time.perf_counter()
        requests = [self.observers.before_decision(request) for request in requests]
        for request in requests:
            self._prepare_hold(request)
        outcomes = self.scheduler.select_many(requests)
        for at, (request, outcome) in enumerate(zip(requests, outcomes, strict=True)):
            if isinstance(outcome, NoValidHost):
                outcomes[at] = outcome_of(self._retry_in_hold, request, outcome)
        for request, outcome in zip(requests, outcomes, strict=True):
            self.observers.after_decision(request, outcome, time.perf_counter() - started)
        return outcomes

    def _claim_with_fresh_hosts(self, request: Request) -> Decision:
        """Behind Nova the cache may be out of date, so a refusal is final only after a refresh."""
        bridges = self.scheduler.bridges
        if not bridges.are_expected:
            return self._claim(request)

        arrived_at = arrival.of_this_call()
        if bridges.are_behind:
            with contextlib.suppress(SchedulerUnavailable):
                bridges.refresh(arrived_at, _AGGREGATES_WAIT_SECONDS)
        with contextlib.suppress(NoValidHost):
            return self._claim(request)

        bridges.refresh(arrived_at)
        if self.placement:
            self.placement.audit.run()  # This frees the room of builds that Nova has given up.
        try:
            return self._claim(request)
        except NoValidHost:
            if _may_use_any(request, bridges.silent_cells):
                raise SchedulerUnavailable("The database of a cell does not answer.") from None
            raise

    def _claim(self, request: Request) -> Decision:
        self._prepare_hold(request)
        try:
            return self._claim_once(request)
        except NoValidHost as refusal:
            return self._retry_in_hold(request, refusal)

    def _prepare_hold(self, request: Request) -> None:
        if HOLD_HINT in request.hints:
            # If the ledger is down, the decision itself will say so.
            with contextlib.suppress(SchedulerUnavailable):
                self.holds.prepare_for(request)

    def _retry_in_hold(self, request: Request, refusal: NoValidHost) -> Decision:
        """A hold's slots may have to move, and its owner should not wait for the next round."""
        for _ in range(_TRIES_IN_HOLD):
            if not (request.hint(HOLD_HINT) and self.holds.mend_for(request)):
                raise refusal
            try:
                return self._claim_once(request)
            except NoValidHost as again:
                refusal = again
        if self.placement:  # It may refuse for good what the cache allows.
            raise refusal
        raise SchedulerUnavailable(
            "The slots of the hold kept changing while the request was placed. Try again."
        )

    def _claim_once(self, request: Request) -> Decision:
        if self.placement:
            return self.placement.select(request)
        return self.scheduler.select(request)


def _may_use_any(request: Request, cells: frozenset[str]) -> bool:
    target = request.destination
    is_bound = target.cell_uuid and not target.allow_cross_cell_move
    return target.cell_uuid in cells if is_bound else bool(cells)
