"""Ends every breach of a requested zone or of a group's hard policy."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from scheduler_worker.engine.filters.breaches import NOWHERE, Standing
from scheduler_worker.planning.moves import facts
from scheduler_worker.planning.moves.groups import Groups
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Move, Mover, MoveRequest, cost, groups_of
from scheduler_worker.planning.moves.plan import Plan, in_waves
from scheduler_worker.planning.moves.pursuit import of_the_goal, pursue, stuck
from scheduler_worker.planning.moves.relocation import EFFORT, relocate


class _Breach(NamedTuple):
    # Each is the moves that would lessen it. The first is the cheapest, if nobody is in its way.
    remedies: list[list[MoveRequest]]
    # How many of the remedies it takes to end it.
    needed: int = 1


def repair(mover: Mover, groups: Groups) -> Plan:
    """The distance from the goal is the instances outside their zones, then groups' breaches."""
    unknown = facts.unknown_requests(mover, mover.fleet.nodes)
    unknown += groups.unknown_policies(groups.by_id)
    broken = {each.group.id for each in groups if each.is_broken}
    zones = dict(_outside_their_zones(mover))

    def strays() -> list[MoveRequest]:
        return [
            MoveRequest(guest, f"belongs in zone {zone}", crosses_zones=True)
            for guest, zone in zones.items()
            if any(zone not in node.zones for node in mover.fleet.locate(guest.uuid))
        ]

    def suspects() -> list[Standing]:
        return list(map(groups.standing, sorted(broken | _groups_moved(groups, mover.moves))))

    def advance() -> None:
        before = -1
        while before < len(mover.moves):  # one remedy may open the way for another
            before = len(mover.moves)
            # These have to move in any case, which may mend their groups too.
            relocate(mover, strays())
            for group_id in sorted(broken):
                while _lessen_a_breach(mover, groups, group_id):
                    pass

    def undone() -> Iterable[MoveRequest]:
        members = (wanted for standing in suspects() for wanted in _to_blame(mover, standing))
        return {wanted.guest: wanted for wanted in (*members, *strays())}.values()

    def why(wanted: MoveRequest) -> str:
        return f"{mover.why_stuck(wanted).removesuffix('.')}. The move is needed: {wanted.reason}"

    pursue(mover, advance, lambda: (len(strays()), sum(each.breaches for each in suspects())))
    return Plan(in_waves(mover), stuck(mover, advance, undone, why) + of_the_goal(unknown))


def _outside_their_zones(mover: Mover) -> Iterator[tuple[Guest, str]]:
    """Each with the zone that it asked for."""
    for node in mover.fleet.nodes:
        for uuid, instance in node.listed.items():
            if not (shape := instance.shape):
                continue
            zone = (shape.spec or mover.guests.get(uuid, node).request).availability_zone
            if zone and zone not in node.zones:
                yield mover.guests.get(uuid, node), zone


def _breaches(mover: Mover, standing: Standing) -> Iterator[_Breach]:
    if not standing.is_broken:
        return
    group, domains, noun = standing.group, standing.domains, standing.domains.noun

    def guests(uuids: Iterable[str]) -> list[Guest]:
        found = (mover.guests.get(uuid, standing.members[uuid][0]) for uuid in uuids)
        return sorted(found, key=lambda each: (bool(mover.why_fixed(each)), each.ram, each.uuid))

    nowhere = f"its host is in no {noun}, by which group {group.id} goes"
    if standing.is_apart:
        members = standing.by_domain
        for name, surplus in standing.surplus.items():
            crowded = f"{noun} {name} holds too many of anti-affinity group {group.id}"
            reason = nowhere if name == NOWHERE else crowded
            yield _Breach(
                [[MoveRequest(guest, reason)] for guest in guests(members[name])], surplus
            )
        return
    remedies = []
    for names, outside in standing.outsiders.items():
        reason, within = nowhere, None
        if names:
            reason = f"joins affinity group {group.id} in {noun} {', '.join(names)}"
            within = domains.within(np.isin(np.arange(domains.size), domains.ids(names)))
        remedies.append([MoveRequest(guest, reason, within) for guest in guests(outside)])
    yield _Breach(sorted(remedies, key=_least_cost))


def _least_cost(pending: list[MoveRequest]) -> tuple[int, float, int]:
    return len(pending), 0, sum(wanted.guest.ram for wanted in pending)


def _lessen_a_breach(mover: Mover, groups: Groups, group_id: str) -> bool:
    for breach in _breaches(mover, groups.standing(group_id)):
        best: list[Move] = []
        for pending in breach.remedies:
            is_able = not any(mover.why_fixed(each.guest) for each in pending)
            if is_able and not (best and cost(best) <= _least_cost(pending)):
                moves = _remedy(mover, groups, pending, EFFORT // len(breach.remedies))
                best = min(filter(None, (best, moves)), key=cost, default=[])
        if best:
            mover.repeat(best)
            return True
    return False


def _remedy(mover: Mover, groups: Groups, pending: list[MoveRequest], effort: int) -> list[Move]:
    """The moves that run the pending, or none. Leaves the draft as it was.

    Those that make way may belong to broken groups too. If they add as many breaches as the
    pending end, the next remedy might only undo this one, and so on for ever.
    """
    with mover.trial() as trial:
        left = relocate(mover, pending, effort=effort)
        touched = _groups_moved(groups, mover.moves[trial.start :])
        after = sum(groups.standing(id).breaches for id in touched)
    is_nearer = not left and after < sum(groups.standing(id).breaches for id in touched)
    return trial.moves if is_nearer else []


def _groups_moved(groups: Groups, moves: Iterable[Move]) -> set[str]:
    return {id for move in moves for id in groups_of(move.wanted.guest) if id in groups.by_id}


def _to_blame(mover: Mover, standing: Standing) -> Iterator[MoveRequest]:
    """As few of a broken group's members as would have to move."""
    for remedies, needed in _breaches(mover, standing):
        yield from (wanted for pending in remedies[:needed] for wanted in pending)
