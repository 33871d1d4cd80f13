"""Behind Nova the cache is only a hint, so no refusal is final until it has been refreshed."""

import contextlib
from collections.abc import Callable

from scheduler_worker.bus.rpc import arrival
from scheduler_worker.model.decision import Decision, Select
from scheduler_worker.model.errors import NoValidHost, SchedulerUnavailable
from scheduler_worker.model.request import Request
from scheduler_worker.service.nova.bridges import Bridges

# After this a call goes by the aggregates that the cache has.
_AGGREGATES_WAIT_SECONDS = 5.0


def refreshing(
    select: Select, bridges: Bridges, audit: Callable[[], None] = lambda: None
) -> Select:
    """`audit` ends the claims whose allocations are gone."""

    def fresh_select(request: Request) -> Decision:
        if not bridges.are_expected:
            return select(request)
        since = arrival.of_this_call()
        if bridges.are_behind:
            with contextlib.suppress(SchedulerUnavailable):
                bridges.refresh(since, _AGGREGATES_WAIT_SECONDS)
        with contextlib.suppress(NoValidHost):
            return select(request)
        bridges.refresh(since)
        audit()
        try:
            return select(request)
        except NoValidHost:
            if _may_use_any(request, bridges.silent_cells):
                raise SchedulerUnavailable("The database of a cell does not answer.") from None
            raise

    return fresh_select


def _may_use_any(request: Request, cells: frozenset[str]) -> bool:
    target = request.destination
    is_bound = target.cell_uuid and not target.allow_cross_cell_move
    return target.cell_uuid in cells if is_bound else bool(cells)
