"""Ends every breach of a requested zone or of a group's hard policy."""

from collections.abc import Iterable, Iterator

import numpy as np

from scheduler_worker.planning.groups import NOWHERE, Groups, Standing
from scheduler_worker.planning.guests import Guest
from scheduler_worker.planning.moving import Errand, Move, Mover, cost
from scheduler_worker.planning.plan import Plan, in_waves, stuck
from scheduler_worker.planning.rehousing import EFFORT, rehouse

# Errands that would end a breach. The first are the cheapest, if nobody is in their way.
_Remedies = list[list[Errand]]


def repair(mover: Mover, groups: Groups) -> Plan:
    broken = [each.group.id for each in groups if each.is_broken]
    strays = list(_outside_their_zones(mover))
    before = -1
    while before < len(mover.moves):  # one remedy may open the way for another
        before = len(mover.moves)
        # These have to move in any case, which may mend their groups too.
        strays = rehouse(mover, strays)
        for group_id in broken:
            while any(
                _apply_best(mover, each) for each in _breaches(mover, groups.standing(group_id))
            ):
                pass
    left = [*strays]
    for standing in map(groups.standing, broken):
        left += _to_blame(mover, standing)
    return Plan(in_waves(mover), stuck(mover, {each.guest: each for each in left}.values()))


def _outside_their_zones(mover: Mover) -> Iterator[Errand]:
    for node in mover.fleet.nodes:
        for uuid, instance in node.listed.items():
            if not (shape := instance.shape):
                continue
            zone = (shape.request or mover.guests.get(uuid, node).request).availability_zone
            if zone and zone not in node.zones:
                yield Errand(mover.guests.get(uuid, node), f"belongs in zone {zone}")


def _breaches(mover: Mover, standing: Standing) -> Iterator[_Remedies]:
    if not standing.is_broken:
        return
    group, noun = standing.group, standing.domains.noun

    def guests(uuids: Iterable[str]) -> list[Guest]:
        found = (mover.guests.get(uuid, standing.members[uuid][0]) for uuid in uuids)
        return sorted(found, key=lambda each: (bool(each.why_stuck), each.ram, each.uuid))

    if standing.is_apart:
        for name, uuids in standing.crowded.items():
            reason = f"{noun} {name} holds too many of anti-affinity group {group.id}"
            yield [[Errand(guest, reason)] for guest in guests(uuids)]
        return
    remedies = []
    for name, inside in standing.by_domain.items():
        if name != NOWHERE:
            chosen = np.isin(np.arange(standing.domains.size), standing.domains.ids([name]))
            reason = f"joins affinity group {group.id} in {noun} {name}"
            outside, within = standing.members.keys() - inside, standing.domains.touching(chosen)
            remedies.append([Errand(guest, reason, within) for guest in guests(outside)])
    yield sorted(remedies, key=_least_cost)


def _least_cost(errands: list[Errand]) -> tuple[int, int]:
    return len(errands), sum(errand.guest.ram for errand in errands)


def _apply_best(mover: Mover, remedies: _Remedies) -> bool:
    best: list[Move] = []
    for errands in remedies:
        if any(each.guest.why_stuck for each in errands) or (
            best and cost(best) <= _least_cost(errands)
        ):
            continue
        with mover.trial() as trial:
            left = rehouse(mover, errands, effort=EFFORT // len(remedies))
        if not left and (not best or cost(trial.moves) < cost(best)):
            best = trial.moves
    mover.repeat(best)
    return bool(best)


def _to_blame(mover: Mover, standing: Standing) -> Iterator[Errand]:
    """As few of a broken group's members as would have to move."""
    for remedies in _breaches(mover, standing):
        count = len(remedies) - standing.limit if standing.is_apart else 1
        yield from (errand for errands in remedies[:count] for errand in errands)
