"""Finds moves that end a shortfall of the reserve for failures.

Moves add no room. They help where the room is in pieces that are too small, or where an instance
sits on one of the few nodes that another could use.
"""

import numpy as np

from scheduler_worker.planning.failover.fallbacks import Domain
from scheduler_worker.planning.failover.needs import Need
from scheduler_worker.planning.failover.reserve import Reserve
from scheduler_worker.planning.failover.status import name_of, status_of
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Move, Mover, MoveRequest, cost
from scheduler_worker.planning.moves.relocation import move_directly, tightest
from scheduler_worker.plugin import HostState, Mask

# For each homeless need, room is sought on so many nodes, with at most so many moves for each.
_NODES_TRIED, _MOST_MOVES = 8, 12


def shortfall(mover: Mover) -> tuple[int, int]:
    """Returns the homeless instances of all domains together, and their RAM."""
    if not (reserve := mover.reserve):
        return 0, 0
    reserve.retry_all_short(mover.draft.now)
    return reserve.shortfall


def restore(mover: Mover) -> None:
    """Makes moves for as long as it finds any that lower the shortfall."""
    while (reserve := mover.reserve) and any(before := shortfall(mover)):
        worst_first = sorted(_short_in_scope(mover, reserve), key=_by_shortfall, reverse=True)
        # One domain stands for all those that lack room for the same need.
        needs = {need: x for x in reversed(worst_first) for need in x.fallbacks.homeless}
        tries = (
            _best_moves(mover, reserve, x, need, before) for need, x in reversed(needs.items())
        )
        if not (moves := next(filter(None, tries), None)):
            return
        mover.replay(moves)


def still_short(mover: Mover) -> list[str]:
    """Returns a sentence on the shortfall that the plan leaves, if it leaves one."""
    if not (mover.reserve and any(shortfall(mover)) and _short_in_scope(mover, mover.reserve)):
        return []
    advice = "No moves were found that help: add hosts, or delete instances."
    advice = advice if mover.moves_left >= 1 else "A higher --max-moves may help."
    return [f"{status_of(mover.reserve).shortfall_in_words()} {advice}"]


def _short_in_scope(mover: Mover, reserve: Reserve) -> list[Domain]:
    return [x for x in reserve.short if any(mover.scope[node.row] for node in x.nodes)]


def _by_shortfall(domain: Domain) -> tuple[tuple[int, int], str]:
    return domain.fallbacks.shortfall, domain.name


def _best_moves(
    mover: Mover, reserve: Reserve, domain: Domain, need: Need, before: tuple[int, int]
) -> list[Move]:
    """Returns the cheapest moves that it finds to lower the shortfall. They are not made."""
    reserve.update(mover.draft.now)
    if need not in domain.fallbacks.homeless:
        return []
    reason = f"makes room for {name_of(domain, reserve.scope)} to fail"
    elsewhere = ~mover.fleet.mask_of(domain.nodes)
    nodes = _nearest_misses(reserve, domain, need, elsewhere)
    # The domain's own instances may leave it, or others may leave a node that it could use.
    sources = [(_own_guests(mover, reserve, domain, need), elsewhere)]
    sources += ((mover.guests.on([node]), ~mover.fleet.mask_of([node])) for node in nodes)
    found: list[list[Move]] = []
    for guests, targets in sources:
        most = min(map(len, found), default=_MOST_MOVES)
        for is_largest_first in False, True:
            in_order = sorted(guests, key=lambda x: (x.ram, x.uuid), reverse=is_largest_first)
            requests = [MoveRequest(guest, reason, targets) for guest in in_order]
            found += filter(None, [_until_better(mover, requests, before, most)])
    return min(found, key=cost, default=[])


def _own_guests(mover: Mover, reserve: Reserve, domain: Domain, need: Need) -> list[Guest]:
    """Returns those of the domain's guests that compete for the nodes which the need could use."""

    needs = reserve.domains.needs_in(domain)
    competing = {x.kind for x in domain.needs if (x.kind.suitable & need.kind.suitable).any()}
    guests = mover.guests.on(domain.nodes)
    return [x for x in guests if x.uuid in needs and needs[x.uuid].kind in competing]


def _nearest_misses(reserve: Reserve, domain: Domain, need: Need, among: Mask) -> list[HostState]:
    """Returns the nodes that lack least for one more of the need, beside the domain's load."""
    room, fleet = reserve.room, reserve.cache.fleet
    lack = np.zeros(len(fleet))
    for resource, amount in need.kind.amounts[True].items():
        left = room.free(resource).copy()
        for node, load in domain.fallbacks.loads.items():
            left[node.row] -= load.amounts.get(resource, 0)
        lack += np.maximum(1 - left / amount, 0)
    rows = np.flatnonzero(domain.fallbacks.wanted[need] & room.usable & among)
    rows = rows[np.lexsort((fleet.name_rank[rows], lack[rows]))]
    return [fleet.nodes[row] for row in rows[:_NODES_TRIED]]


def _until_better(
    mover: Mover, requests: list[MoveRequest], before: tuple[int, int], most: int
) -> list[Move]:
    """Tries the moves in turn, and returns those made by the time that the shortfall is lower."""
    with mover.trial() as trial:
        for request in requests:
            if len(trial.moves) >= most:
                break
            if move_directly(mover, request, tightest) and _is_lower(shortfall(mover), before):
                return trial.moves
    return []


def _is_lower(after: tuple[int, int], before: tuple[int, int]) -> bool:
    """RAM counts first, as room for one large instance is harder to make than for a few small."""
    return after[::-1] < before[::-1]
