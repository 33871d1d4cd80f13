"""Builds in advance the columns that decisions need, so that the first call is not slow."""

import contextlib
from collections.abc import Iterable

from scheduler_worker.engine import filters, weighers
from scheduler_worker.engine.booking import start_search
from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filter_chain import FilterChain
from scheduler_worker.engine.guard import P
from scheduler_worker.model.errors import SchedulerError
from scheduler_worker.plugin import Request
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft


def rehearse(engine: Engine, requests: Iterable[Request], cache: HostCache, now: float) -> None:
    """Runs the built-in checks, filters and weighers on each request, and claims nothing."""
    fleet = cache.fleet
    _ = fleet.name_rank, fleet.by_nova_cell, fleet.by_zones
    for request in requests:
        search = start_search(Draft(cache, now), request)
        with contextlib.suppress(SchedulerError):
            for step in FilterChain.of(request, _built_in(engine.filters)).steps:
                step.mask(search)
            for weigher in _built_in(engine.weighers):
                if weigher.applies(request):
                    weigher.multipliers(search)
                    weigher.weigh(search)
        search.memo.clear()


def _built_in(plugins: Iterable[P]) -> list[P]:
    """Leaves out a site's own plug-ins, which must not be shown requests that nobody made."""
    ours = f"{filters.__name__}.", f"{weighers.__name__}."
    return [each for each in plugins if type(each).__module__.startswith(ours)]
