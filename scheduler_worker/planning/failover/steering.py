"""Which nodes an instance can take without spoiling the fallbacks of others."""

from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np

from scheduler_worker.model.request import Request
from scheduler_worker.planning.failover.fallbacks import Domain
from scheduler_worker.planning.failover.kinds import Kind, amounts_of
from scheduler_worker.planning.failover.needs import Need
from scheduler_worker.planning.failover.reserve import Reserve
from scheduler_worker.plugin import HostState, Mask, Search

# There is plenty of room if so many nodes are left to choose from, or so many for a guest that
# needs NUMA cells or devices, and if they have this multiple of the reserve free besides.
_MANY_NODES, _MANY_NODES_WITH_HARDWARE, _MANY_RESERVES = 4, 32, 2


def outside_the_reserve(reserve: Reserve, request: Request) -> Mask:
    """Returns the nodes that could take the instance and still keep all of their reserve."""
    nodes = reserve.room.nodes_with(amounts_of(request), reserve.reserved.columns)
    if reserve.room.pools:
        amounts = request.demand.resources
        nodes = reserve.room.with_pool_room(nodes, amounts, reserve.kept_in_pools(amounts))
    if request.hardware:
        nodes &= ~reserve.reserved.nodes_keeping_hardware()
    for group_id in _group_ids(request):
        nodes &= ~_kept_for_members(reserve, reserve.domains.with_members_of(group_id), [group_id])
    return nodes


def has_plenty(reserve: Reserve, request: Request, outside: Mask) -> bool:
    """Whether these nodes have so much room that any way of seeking fallbacks will find them."""
    count = int(np.count_nonzero(outside))
    if count < (_MANY_NODES_WITH_HARDWARE if request.hardware else _MANY_NODES):
        return False
    for resource, amount in request.demand.resources.items():
        if (kept := reserve.reserved.columns.get(resource)) is not None:
            enough = _MANY_RESERVES * kept.sum()
            if count * amount < enough > (reserve.room.free(resource) - kept)[outside].sum():
                return False
    pools = reserve.reserved.in_pools.items()
    return all(reserve.room.pools.get(x, 0) - kept >= _MANY_RESERVES * kept for x, kept in pools)


def failed_domain(reserve: Reserve, node: HostState) -> Domain:
    """Returns the node's domain, up to date. Of several, it is the one with most nodes out."""
    reserve.update(reserve.now, only=node)
    return max(reserve.domains.of(node), key=lambda x: sum(map(reserve.is_out, x.nodes)))


def fallbacks_in(reserve: Reserve, domain: Domain) -> dict[str, HostState]:
    """Deals the domain's fallbacks out to its instances and slots, by UUID."""
    left = {need: Counter(nodes).elements() for need, nodes in domain.fallbacks.placed.items()}
    needs = reserve.domains.needs_in(domain).items()
    dealt = ((uuid, next(left[need], None)) for uuid, need in needs if need in left)
    return {uuid: node for uuid, node in dealt if node}


def safe_for_evacuee(reserve: Reserve, search: Search, source: HostState) -> Mask:
    """Returns nodes for an instance that must leave `source`, such that the rest can still follow.

    Room outside the reserve comes first, as that leaves the other domains their protection.
    """
    request, domain = search.request, failed_domain(reserve, source)
    outside = search.candidates & outside_the_reserve(reserve, request)
    if request.slot_move:
        own = _fallback_of_slot(reserve, request)
        # Other slots may be out of the draft too, and then their fallbacks look like free room.
        must_keep_to_own = not has_plenty(reserve, request, outside)
    else:
        need = reserve.domains.need_of(search.instance_uuid, source)
        own = search.fleet.mask_of(domain.fallbacks.placed.get(need, ()) if need else ())
        # Another node might keep a later member of its group from any fallback.
        must_keep_to_own = bool(need and need.group_ids)
    own &= search.candidates
    for nodes in (own, outside) if must_keep_to_own else (outside, own):
        if nodes.any():
            return nodes
    return _beside(reserve, request, domain)


def open_to_slot(reserve: Reserve, request: Request, source: HostState) -> Mask:
    """A slot may not take the fallback of an instance, which is down while the slot only waits."""
    domain = failed_domain(reserve, source)
    return _beside(reserve, request, domain) | _fallback_of_slot(reserve, request)


def _fallback_of_slot(reserve: Reserve, request: Request) -> Mask:
    key, fleet = request.slot_move and request.slot_move.fallback, reserve.cache.fleet
    return fleet.mask_of(filter(None, [fleet.get(key)] if key else []))


def _beside(reserve: Reserve, request: Request, domain: Domain) -> Mask:
    """Returns the nodes that could take the instance as well as all that the domain would send."""
    kind = Kind(request, np.zeros(0, np.bool_), request.hardware)
    loads = domain.fallbacks.loads.items()
    full = (node for node, load in loads if not reserve.room.holds(node, load.plus(kind, 1, node)))
    kept = _kept_for_members(reserve, [domain], _group_ids(request))
    return sparing_pools(reserve, request, domain, ~(reserve.cache.fleet.mask_of(full) | kept))


def sparing_pools(reserve: Reserve, request: Request, domain: Domain, nodes: Mask) -> Mask:
    """Returns those of the nodes whose pools have room for the instance and for the domain."""
    needs = domain.fallbacks.pool_loads().needs if reserve.room.pools else {}
    return reserve.room.with_pool_room(nodes, request.demand.resources, needs)


def _kept_for_members(
    reserve: Reserve, domains: Iterable[Domain], group_ids: Collection[str]
) -> Mask:
    """Returns the nodes on which a new member might rule out the fallback of another."""
    fleet = reserve.cache.fleet
    kept = fleet.mask_of(())
    fallbacks: dict[HostState, tuple[Domain, Need]] = {
        node: (domain, need)
        for domain in domains
        for group_id in group_ids
        for need in domain.members.get(group_id, ())
        for node in domain.fallbacks.placed.get(need, ())
        if fleet.has(node)
    }
    for node, (domain, need) in fallbacks.items():
        for divide in domain.fallbacks.divisions[need] or ():
            division = divide(fleet)
            chosen = np.zeros(division.size, np.bool_)
            chosen[division.ids_of(node)] = True
            kept |= division.touching(chosen)
    return kept


def _group_ids(request: Request) -> list[str]:
    links = request.hold_terms.links.values() if request.hold_terms else ()
    in_stack = {group.id for link in links for group in link.groups}
    return [*in_stack, *([request.group.id] if request.group else ())]
