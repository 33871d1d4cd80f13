"""A local search for the fallbacks that `pack` has missed.

A worker may have had fallbacks for everybody that `pack` does not find again: more room, or one
instance fewer, can make a first fit come out worse. So before a domain is called short, a homeless
instance is put in the place of others, which then look for room, and so on.
"""

import random
from collections import Counter

import numpy as np

from scheduler_worker.planning.failover.fallbacks import Domain, Fallbacks, Packer
from scheduler_worker.planning.failover.kinds import Kind
from scheduler_worker.planning.failover.needs import Census
from scheduler_worker.planning.failover.room import NO_LOAD, Room

_STEPS, _STEPS_FOR_A_GROUP = 400, 10
# A step that leaves more instances out is kept with this chance, so as to get out of a dead end.
_CHANCE_OF_WORSE = 0.15


def rearrange(domain: Domain, room: Room, census: Census, start: Fallbacks) -> Fallbacks:
    """Returns the best fallbacks that it finds. The same start always gives the same result."""
    best = current = start
    # A member that is crowded out can only gain if another of the domain's takes a different node.
    may_swap = any(
        len(domain.members[id]) > 1 for need in start.crowded_out for id in need.group_ids
    )
    if not ((start.homeless or may_swap) and _may_all_fit(domain, room, start)):
        return start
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


def _may_all_fit(domain: Domain, room: Room, start: Fallbacks) -> bool:
    """Returns False if counting shows that there is too little room."""
    counts = Counter[Kind]()
    for need, count in domain.needs.items():
        counts[need.kind] += 0 if need in start.unrebuildable else count
    is_open = np.zeros(len(room.fleet), np.bool_)
    for kind in +counts:
        is_open[room.by_name[room.open_to(kind)]] = True
    is_open &= ~room.fleet.mask_of(domain.nodes)

    least = Counter[str]()
    for kind, count in counts.items():
        least.update(
            {
                x: count * min(n, kind.amounts[True].get(x, 0))
                for x, n in kind.amounts[False].items()
            }
        )
    if any(room.free(x)[is_open].sum() < amount for x, amount in least.items()):
        return False
    return all(_has_room_for(need.kind, counts[need.kind], domain, room) for need in start.homeless)


def _has_room_for(kind: Kind, count: int, domain: Domain, room: Room) -> bool:
    """Whether so many of the kind would fit, if they were all that the domain had."""
    for row in room.by_name[room.open_to(kind)]:
        if (node := room.fleet.nodes[row]) not in domain.nodes:
            count -= room.count_fitting(kind, count, node, NO_LOAD, 0)
        if count <= 0:
            return True
    return False
