"""The goal that ends every breach of a requested zone or of a group's hard policy.

It also ends a shortfall of the reserve for failures, by way of `restoring.py`.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from scheduler_worker.engine.filters.breaches import NOWHERE, Standing
from scheduler_worker.model import progress
from scheduler_worker.planning.moves import facts
from scheduler_worker.planning.moves.base import Distance, Goal
from scheduler_worker.planning.moves.groups import Groups
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Move, Mover, MoveRequest, cost, groups_of
from scheduler_worker.planning.moves.plan import Plan
from scheduler_worker.planning.moves.pursuit import general_problems, make_plan
from scheduler_worker.planning.moves.relocation import EFFORT, relocate
from scheduler_worker.planning.moves.restoring import Restorer, shortfall


class _Breach(NamedTuple):
    # Each remedy is a list of moves that would lessen the breach. The first is the cheapest,
    # unless bystanders have to move for it.
    remedies: list[list[MoveRequest]]
    # This many of the remedies are needed to end the breach.
    needed: int = 1


def repair(mover: Mover, groups: Groups) -> Plan:
    """Plans to bring every instance into its requested zone, and to mend every broken group.

    Only the instances in the mover's scope count, and the groups that have a member there.
    """
    problems = facts.unknown_requests(mover, mover.nodes_in_scope)
    problems += groups.unknown_policies(groups.by_id)
    restorer = Restorer(mover, mover.reserve) if mover.reserve else None
    plan = make_plan(_Repair(mover, groups, restorer), problems)
    return replace(
        plan, stuck=plan.stuck + general_problems(restorer.problems() if restorer else ())
    )


class _Repair(Goal):
    def __init__(self, mover: Mover, groups: Groups, restorer: Restorer | None) -> None:
        super().__init__(mover)
        self._restorer = restorer
        self._groups = groups
        # These two describe the fleet before the first move.
        self._broken_ids = {
            each.group.id for each in groups if each.is_broken and _is_in_scope(mover, each)
        }
        self._requested_zones = dict(outside_their_zones(mover))

    def advance(self) -> None:
        mover, before = self.mover, -1
        # One remedy may make another possible, so this goes on until a pass makes no move.
        while before < len(mover.moves):
            before = len(mover.moves)
            # Guests in the wrong zone go first. They must move anyway, which may mend a group too.
            relocate(mover, self._zone_moves())
            for group_id in progress.over(sorted(self._broken_ids), "Mending each group"):
                while _lessen_a_breach(mover, self._groups, group_id):
                    pass
            if self._restorer:
                self._restorer.restore()

    def distance(self) -> Distance:
        breaches = sum(each.breaches for each in self._affected_groups())
        return len(self._zone_moves()), breaches, *shortfall(self.mover)

    def pending(self) -> list[MoveRequest]:
        members = (x for group in self._affected_groups() for x in _needed_moves(self.mover, group))
        return list({each.guest: each for each in (*members, *self._zone_moves())}.values())

    def why_stuck(self, move_request: MoveRequest) -> str:
        cause = super().why_stuck(move_request).removesuffix(".")
        return f"{cause}. The move is needed: {move_request.reason}"

    def _zone_moves(self) -> list[MoveRequest]:
        """Returns a move for each guest that is still outside the zone that it asked for."""
        return [
            MoveRequest(guest, f"belongs in zone {zone}", crosses_zones=True)
            for guest, zone in self._requested_zones.items()
            if any(zone not in node.zones for node in self.mover.fleet.locate(guest.uuid))
        ]

    def _affected_groups(self) -> list[Standing]:
        """Returns the present state of each group that was broken, or has had a member moved."""
        ids = self._broken_ids | _groups_moved(self._groups, self.mover.moves)
        return list(map(self._groups.standing, sorted(ids)))


def _is_in_scope(mover: Mover, standing: Standing) -> bool:
    nodes = (mover.fleet.get(node.key) for nodes in standing.members.values() for node in nodes)
    # A member's node may be unknown, which must not hide a breach from a plan for the whole fleet.
    return bool(mover.scope.all()) or any(node and mover.scope[node.row] for node in nodes)


def outside_their_zones(mover: Mover) -> Iterator[tuple[Guest, str]]:
    """Yields each guest that is not in the zone that it asked for, with that zone."""
    for node in mover.nodes_in_scope:
        for uuid, instance in node.listed.items():
            if not (shape := instance.shape):
                continue
            zone = (shape.spec or mover.guests.get(uuid, node).request).availability_zone
            if zone and zone not in node.zones:
                yield mover.guests.get(uuid, node), zone


def _breaches(mover: Mover, standing: Standing) -> Iterator[_Breach]:
    """Yields a breach for each crowded domain, or one for an affinity group that is split."""
    if not standing.is_broken:
        return
    group, domains, noun = standing.group, standing.domains, standing.domains.noun

    def easiest_first(uuids: Iterable[str]) -> list[Guest]:
        found = (mover.guests.get(uuid, standing.members[uuid][0]) for uuid in uuids)
        return sorted(found, key=lambda x: (bool(mover.why_immovable(x)), x.ram, x.uuid))

    nowhere = f"group {group.id} is placed by {noun}, but its host is in no {noun}"
    if standing.is_apart:
        members = standing.by_domain
        for name, surplus in standing.surplus.items():
            crowded = f"{noun} {name} has too many members of anti-affinity group {group.id}"
            reason = nowhere if name == NOWHERE else crowded
            guests = easiest_first(members[name])
            yield _Breach([[MoveRequest(guest, reason)] for guest in guests], surplus)
        return
    remedies = []
    for names, outside in standing.outsiders.items():
        reason, within = nowhere, None
        if names:
            reason = f"joins affinity group {group.id} in {noun} {', '.join(names)}"
            within = domains.within(np.isin(np.arange(domains.size), domains.ids(names)))
        remedies.append([MoveRequest(guest, reason, within) for guest in easiest_first(outside)])
    yield _Breach(sorted(remedies, key=_least_cost))


def _least_cost(remedy: list[MoveRequest]) -> tuple[int, float, int]:
    """Returns the `cost` that the remedy has if it needs no bystander and adds no soft penalty."""
    return len(remedy), 0, sum(each.guest.ram for each in remedy)


def _lessen_a_breach(mover: Mover, groups: Groups, group_id: str) -> bool:
    """Applies the cheapest remedy of the group's first breach that has one. Tells if it could."""
    for breach in _breaches(mover, groups.standing(group_id)):
        best: list[Move] = []
        for remedy in breach.remedies:
            can_move = not any(mover.why_immovable(each.guest) for each in remedy)
            if can_move and not (best and cost(best) <= _least_cost(remedy)):
                moves = _try_remedy(mover, groups, remedy, EFFORT // len(breach.remedies))
                best = min(filter(None, (best, moves)), key=cost, default=[])
        if best:
            mover.replay(best)
            return True
    return False


def _try_remedy(mover: Mover, groups: Groups, remedy: list[MoveRequest], effort: int) -> list[Move]:
    """Returns the moves that carry out the remedy, or none. The draft is left as it was.

    Bystanders may belong to broken groups too. A remedy is rejected if their moves add as many
    breaches as it ends, because the next remedy might only undo it, and so on for ever.
    """
    with mover.trial() as trial:
        left = relocate(mover, remedy, effort=effort)
        touched = _groups_moved(groups, trial.moves)
        after = sum(groups.standing(id).breaches for id in touched)
    is_nearer = not left and after < sum(groups.standing(id).breaches for id in touched)
    return trial.moves if is_nearer else []


def _groups_moved(groups: Groups, moves: Iterable[Move]) -> set[str]:
    return {id for move in moves for id in groups_of(move.guest) if id in groups.by_id}


def _needed_moves(mover: Mover, standing: Standing) -> Iterator[MoveRequest]:
    """Yields the fewest moves of a group's members that would mend it."""
    for remedies, needed in _breaches(mover, standing):
        yield from (each for remedy in remedies[:needed] for each in remedy)
