"""Tells a request that must wait for room from one that no host could take even when empty.

It says so only where that is certain. A report lists only the PCI devices that are free, so a lack
of those proves nothing.
"""

import numpy as np

from scheduler_worker.engine import always_on
from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filters.inventory import ResourceFilter
from scheduler_worker.engine.filters.numa import NUMATopologyFilter
from scheduler_worker.engine.guard import ask, passing
from scheduler_worker.model.amounts import more_than
from scheduler_worker.model.hardware import FitRules, HardwareDemand, HostHardware
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Request, Search
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.fleet import Change, Fleet
from scheduler_worker.state.hardware.fit import consume
from scheduler_worker.state.hardware.release import without_guests


def why_never(engine: Engine, draft: Draft, request: Request) -> str:
    """Returns sentences that say why freeing room would not help, or "" if it might."""
    search = engine.search(draft, request)
    chain, fleet = engine.chain(search), search.fleet
    if not len(fleet) or _has_spares(fleet):
        return ""
    for step in chain.steps:
        if step.once_per_request and step in always_on.CHECKS:
            search.candidates = passing(step, search)
            if not search.candidates.any():
                return f"{_needs(step, search)}No host passes step {step.name}, even when empty."

    for nodes in fleet.everywhere(), chain.eligible(search):
        for step in chain.steps:
            left = _when_empty(step, search, nodes)
            if nodes.any() and not left.any():
                hosts = "No host" if nodes.all() else "No host that suits it otherwise"
                lack = _lack(step, search, nodes)
                return f"{_needs(step, search)}{hosts} {lack}, even when empty."
            nodes = left
    return ""


def why_too_large(step: ResourceFilter, search: Search, nodes: Mask) -> str:
    """Returns a phrase like "has more than 64 GiB", if none of the nodes ever has enough."""
    if not nodes.any() or _when_empty(step, search, nodes).any() or _has_spares(search.fleet):
        return ""
    return _lack(step, search, nodes)


def _has_spares(fleet: Fleet) -> bool:
    """A spare host has other figures once it is given a type."""
    return any(node.spare for node in fleet.nodes)


def _when_empty(step: Filter, search: Search, nodes: Mask) -> Mask:
    """Returns those of the nodes that the step might pass if they ran nothing."""
    if isinstance(step, ResourceFilter):
        return nodes & (_most(step, search) >= step.amounts(search))
    if not (isinstance(step, NUMATopologyFilter) and (hardware := search.request.hardware)):
        return nodes
    layouts = search.fleet.categories(_empty_layout, _empty_layout, Change.HARDWARE)
    cells_alone = HardwareDemand(hardware.topology)
    fits: Mask = layouts.judge(cells_alone, lambda x: bool(consume(x[0], cells_alone, x[1])))
    return nodes & fits


def _empty_layout(node: HostState) -> tuple[HostHardware, FitRules]:
    return without_guests(node.report.hardware), node.fit_rules


def _most(step: ResourceFilter, search: Search) -> Column:
    """The most of the resource that one instance could have on each node."""
    usage = step.resource_usage(search.fleet)
    return np.minimum(usage.limit, usage.max_unit)


def _needs(step: Filter, search: Search) -> str:
    need = ask(step, step.requirement, search.request)
    return f"It needs {need}. " if need else ""


def _lack(step: Filter, search: Search, nodes: Mask) -> str:
    if not isinstance(step, ResourceFilter):
        return "has NUMA cells that could hold it"
    return f"has {more_than(step.resource, _most(step, search)[nodes].max())}"
