"""For an operator who asks why a request was refused: the holds that keep the room it needs."""

import contextlib
from collections import Counter
from collections.abc import Iterator

import numpy as np

from scheduler_worker.engine.booking import start_search
from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filters.rule_filter import RuleFilter
from scheduler_worker.model.errors import SchedulerError
from scheduler_worker.model.holds import HOLD_HINT, Slot
from scheduler_worker.plugin import Column, HostState, Request
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.fleet import Change, Fleet

# Taking a node's slots out takes time, so only this many more nodes than instances are tried.
_SPARE_NODES = 4


def holds_in_the_way(engine: Engine, draft: Draft, request: Request) -> tuple[str, ...]:
    """The holds on whose room the request would be placed. Tenants must not see the names."""
    cache, fleet = draft.cache, draft.cache.fleet
    # A first boot that names a hold can go nowhere but into that hold's slots.
    is_first_boot = not (
        request.destination.cell_uuid or (request.hold_terms and request.hold_terms.links)
    )
    if not cache.slots.any_charged or (request.hint(HOLD_HINT) and is_first_boot):
        return ()
    with contextlib.suppress(SchedulerError), draft.trial():
        search = start_search(draft, engine.prefilter(request, cache), counts_free_slots=False)
        chain = engine.chain(search)
        chain.eligible(search)
        chain.only(lambda step: isinstance(step, RuleFilter)).narrow(search)
        search.memo.clear()  # a cycle, whose columns would wait for the garbage collector
        able = search.candidates
        able &= fleet.derive("reserved count", lambda node: node.reserved_count, Change.USAGE) > 0
        for name, amount in request.demand.resources.items():
            if amount == request.demand.on_node(False).get(name):
                able &= fleet.resource_usage(name).free + _reserved(fleet, name) >= amount
        rows = np.flatnonzero(able)[: len(request.instance_uuids) + _SPARE_NODES].tolist()
        slots = [slot for row in rows for slot in _to_give_way(fleet.nodes[row], request, draft)]
        draft.remove(slots)
        if slots:
            picked = {first.node_key for first, *_ in engine.decide(draft, request).selections}
            return cache.holds.names_of(slot for slot in slots if slot.node_key in picked)
    return ()


def _to_give_way(node: HostState, request: Request, draft: Draft) -> Iterator[Slot]:
    """As many of the node's slots as would leave room for all of the request's instances."""
    usage, count = node.resource_usage(), len(request.instance_uuids)
    needs = node.resources_for(request.demand).items()
    lacking = Counter(
        {
            name: count * x - int(usage[name].free)
            for name, x in needs
            if name in usage and usage[name].free < count * x
        }
    )
    # Where amounts are not what is lacking, there is no telling which slots are in the way.
    is_by_amount = bool(lacking) and not request.hardware
    for slot in draft.cache.slots.charged_to(node.key):
        if not is_by_amount or lacking.keys() & slot.usage.resources:
            lacking -= Counter(slot.usage.resources)
            yield slot


def _reserved(fleet: Fleet, resource: str) -> Column:
    key = "reserved", resource
    return fleet.derive(key, lambda node: node.reserved.get(resource, 0), Change.USAGE)
