"""A local search for the fallbacks that `pack` has missed.

A worker may have had fallbacks for everybody that `pack` does not find again: more room, or one
instance fewer, can make a first fit come out worse. So before a domain is called short, a homeless
instance is put in the place of others, which then look for room, and so on.
"""

import random
from collections import Counter

import numpy as np

from scheduler_worker.planning.failover.fallbacks import Domain, Fallbacks, Packer
from scheduler_worker.planning.failover.needs import Census, Need
from scheduler_worker.planning.failover.room import NO_LOAD, Room
from scheduler_worker.plugin import Mask

_STEPS, _STEPS_FOR_A_GROUP = 400, 10
# A step that leaves more instances out is kept with this chance, so as to get out of a dead end.
_CHANCE_OF_WORSE = 0.15


def rearrange(domain: Domain, room: Room, census: Census, start: Fallbacks) -> Fallbacks:
    """Returns the best fallbacks that it finds. The same start always gives the same result."""
    if not _is_worth_trying(domain, room, start):
        return start
    best = current = start
    rng = random.Random(0)
    for _ in range(_STEPS if start.homeless else _STEPS_FOR_A_GROUP):
        if not (left_out := current.left_out):
            break
        packer = Packer(domain, room, census, current.copy())
        packer.force_in(rng.choice(left_out), rng)
        found = packer.fallbacks
        if found.rank[0] <= current.rank[0] or rng.random() < _CHANCE_OF_WORSE:
            current = found
        best = min(best, found, key=lambda each: each.rank)
    return best


def lacks_room_in_all(domain: Domain, fallbacks: Fallbacks, room: Room, nodes: Mask) -> bool:
    """Whether these nodes, without the domain's own, have less free than it needs altogether."""
    needed = Counter[str]()
    for need, count in domain.needs.items():
        if need not in fallbacks.unrebuildable:
            without_pcpu, with_pcpu = map(Counter, need.kind.amounts)
            needed.update({x: count * amount for x, amount in (without_pcpu & with_pcpu).items()})
    others = nodes & ~room.fleet.mask_of(domain.nodes)
    return any(room.free(x)[others].clip(min=0).sum() < amount for x, amount in needed.items())


def _is_worth_trying(domain: Domain, room: Room, start: Fallbacks) -> bool:
    """Returns False if counting shows that not all could have a fallback."""
    if not start.homeless:
        # Such a member can gain only if another of the same domain takes a different node.
        return any(len(domain.members[id]) > 1 for x in start.crowded_out for id in x.group_ids)
    if not all(_has_room_for(need, start, domain, room) for need in start.homeless):
        return False
    is_open = np.zeros(len(room.fleet), np.bool_)
    for kind in {need.kind for need in domain.needs}:
        is_open[room.by_name[room.open_to(kind)]] = True
    return not lacks_room_in_all(domain, start, room, is_open)


def _has_room_for(need: Need, start: Fallbacks, domain: Domain, room: Room) -> bool:
    """Whether the need's instances would fit, if they were all that the domain had."""
    count, rows = domain.needs[need], room.by_name[room.open_to(need.kind)]
    # `wanted` leaves out the fallbacks of the other members here, which a search may change.
    has_siblings = any(start.divisions.get(x) for id in need.group_ids for x in domain.members[id])
    for row in rows if has_siblings else rows[start.wanted[need][rows]]:
        if (node := room.fleet.nodes[row]) not in domain.nodes:
            count -= room.count_fitting(need.kind, count, node, NO_LOAD, 0)
        if count <= 0:
            return True
    return False
