"""Tells what a request is for, since Nova words a boot, a resize and an evacuation alike."""

import enum
from typing import NamedTuple

from scheduler_worker.model.report import DISK_GB, PCPU, VCPU
from scheduler_worker.planning.failover.reserve import Reserve
from scheduler_worker.plugin import HostState, Request, Search

_SIZES = VCPU, PCPU, DISK_GB


class Purpose(enum.Enum):
    """What a request is for, which decides whether it may use the reserve."""

    # A new instance, a larger size or a new slot. It is refused if the reserve would be short.
    GROWTH = enum.auto()
    # A move between nodes that work. It is refused only if it would be what makes the reserve
    # short, since the moves that end a shortfall must go on.
    MIGRATION = enum.auto()
    # A move off a node that is down, stale or disabled, or of a free slot. It is never refused.
    EVACUATION = enum.auto()
    # A smaller size, or an instance that takes a slot. It is never refused.
    PROMISED = enum.auto()


class Intent(NamedTuple):
    purpose: Purpose
    # The node that the instance leaves, if that is known.
    source: HostState | None = None


def intent_of(search: Search, reserve: Reserve) -> Intent:
    """Judges the instance that is being placed. Its new claim must not be in the draft yet."""
    request, uuid = search.request, search.instance_uuid
    if request.slot_move:
        return Intent(Purpose.EVACUATION, search.fleet.get(request.slot_move.source))
    if must_take_slot(request):
        return Intent(Purpose.PROMISED)
    if not (source := reserve.census.home_of(uuid, search.now)):
        return Intent(Purpose.EVACUATION if _flees_unseen(search) else Purpose.GROWTH)
    reserve.notice(search.now)
    if reserve.is_out(source):
        return Intent(Purpose.EVACUATION, source)
    if not (need := reserve.census.need_of(uuid, source, search.now)):
        return Intent(Purpose.MIGRATION, source)
    return Intent(_by_size(need.kind.request, request, source), source)


def _by_size(present: Request, wanted: Request, node: HostState) -> Purpose:
    """Tells a migration from a resize."""
    old, new = (node.resources_for(each.demand) for each in (present, wanted))
    # A report does not show what an instance's ports and devices add to its request.
    in_flavor = {key.rpartition(":")[2] for key in wanted.flavor.extra_specs}
    new = {x: n for x, n in new.items() if x in old or x in in_flavor or x in _SIZES}
    if any(amount > old.get(resource, 0) for resource, amount in new.items()):
        return Purpose.GROWTH
    return Purpose.MIGRATION if new == old else Purpose.PROMISED


def must_take_slot(request: Request) -> bool:
    terms = request.hold_terms
    return bool(terms and terms.offers and not terms.is_optional)


def _flees_unseen(search: Search) -> bool:
    """Whether an instance that no report lists is being moved off a node that is out of service.

    That node may list no instances, or may have been silent since before this worker started. Nova
    does not label an evacuation, but it has the request ignore the host that is being left.
    """
    fleet = search.fleet
    if not search.request.ignore_hosts:
        return False
    is_up = fleet.is_up(search.now)
    return any(
        not any(is_up[node.row] or node.report.instances is not None for node in fleet.named(host))
        for host in search.request.ignore_hosts
    )
