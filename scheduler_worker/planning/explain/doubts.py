"""Says which facts `explain` and `capacity` lack, where those could change the answer.

A real call asks Placement and Neutron. A question asks only the cache.
"""

from collections.abc import Iterator

import numpy as np

from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filters.pools import pool_rooms
from scheduler_worker.engine.filters.providers import ProviderCheck
from scheduler_worker.engine.prefilters import marks
from scheduler_worker.model.text import some_of
from scheduler_worker.plugin import Mask, Search


def why_maybe_fewer(engine: Engine, search: Search) -> Iterator[str]:
    """Yields the reasons for which an instance that seems to fit might be refused."""
    request, fleet = search.request, search.fleet
    if request.is_rebuild:
        return
    if request.networks and engine.request_filters.follows_segments:
        yield "Neutron was not asked which hosts can reach the request's networks."
    # Nova asks for a PCI device for each port that is remote-managed.
    if request.hardware and request.hardware.pci and any(x.port_id for x in request.networks):
        yield "Neutron was not asked whether a port needs a host with remote-managed devices."
    groups = request.granular.groups
    if any(x.in_tree or (x.suffix and (x.member_of or x.not_member_of)) for x in groups):
        yield "Placement was not asked about the tree or aggregates that a request group names."
    for resource in request.demand.resources:
        sharing = np.flatnonzero(marks.nodes_with(fleet, marks.shared(resource))).tolist()
        nodes = (fleet.nodes[row] for row in sharing)
        if hosts := sorted({node.host for node in nodes if not node.pools_of(resource)}):
            yield (
                f"It is not known how much {resource} is left in the shared pool of "
                f"{some_of(hosts)}, so it was taken for empty. An older bridge did not report that."
            )
    has_traits = any(each.required_traits or each.forbidden_traits for each in groups)
    for resource, room in pool_rooms(fleet, request).items():
        if room.offers_a_choice and (has_traits or room.overlaps):
            yield f"Placement was not asked which of a host's pools would supply the {resource}."


def why_maybe_more(engine: Engine, search: Search) -> Iterator[str]:
    """Yields the reasons for which more of the request's instances might fit than were found to."""
    chain = engine.chain(search)
    check = next((step for step in chain.steps if isinstance(step, ProviderCheck)), None)
    if not (check and (given_up := check.given_up_on(search)).any()):
        return
    others = chain.without(check)
    search.candidates = search.candidates & given_up
    others.narrow(search)
    matters: Mask = others.room(search) > check.capacity(search)
    if hosts := sorted({search.fleet.nodes[row].host for row in np.flatnonzero(matters).tolist()}):
        yield (
            f"The search among the resource providers of {some_of(hosts)} was cut short, so there "
            "may be more room than it found."
        )
