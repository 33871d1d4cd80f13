"""Finds moves that end a shortfall of the reserve for failures.

Moves add no room. They help where the room is in pieces that are too small, or where an instance
sits on one of the few nodes that another could use.
"""

import numpy as np

from scheduler_worker.planning.failover.fallbacks import Domain
from scheduler_worker.planning.failover.needs import Need
from scheduler_worker.planning.failover.rearranging import lacks_room_in_all
from scheduler_worker.planning.failover.reserve import Reserve
from scheduler_worker.planning.failover.status import name_of, status_of
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Move, Mover, MoveRequest, cost
from scheduler_worker.planning.moves.relocation import move_directly, tightest
from scheduler_worker.plugin import HostState

# For each homeless need, room is sought on so many nodes, with at most so many moves for each.
_NODES_TRIED, _MOST_MOVES = 8, 12
# The search ends when it has found fallbacks for so many needs, in all of its trials together.
_EFFORT = 200_000
# Trying a move takes about as long as finding fallbacks for so many needs.
_EFFORT_OF_A_MOVE = 20


def shortfall(mover: Mover) -> tuple[int, int]:
    """Returns the RAM and the number of the homeless instances, of all domains together.

    RAM comes first, as room for one large instance is harder to make than for a few small ones.
    """
    if not (reserve := mover.reserve):
        return 0, 0
    reserve.retry_short(mover.draft.now)
    count, ram = reserve.shortfall
    return ram, count


class Restorer:
    """One search, for one plan."""

    def __init__(self, mover: Mover, reserve: Reserve) -> None:
        self._mover = mover
        self._reserve = reserve
        self._effort = _EFFORT

    def restore(self) -> None:
        """Makes moves for as long as it finds any that lower the shortfall."""
        while any(before := shortfall(self._mover)) and self._mover.moves_left >= 1:
            domains = [x for x in self._short_in_scope() if not self._is_beyond_moves(x)]
            # The worst domain stands for all those that lack room for the same kind.
            by_kind = {need.kind: (x, need) for x in domains[::-1] for need in x.fallbacks.homeless}
            tries = (self._best_moves(x, need, before) for x, need in reversed(by_kind.values()))
            if not (moves := next(filter(None, tries), None)):
                return
            self._mover.replay(moves)

    def problems(self) -> list[str]:
        """Says why the reserve is not whole after the plan, or why that cannot be told."""
        is_short = any(shortfall(self._mover)) and (short := self._short_in_scope())
        status = status_of(self._reserve)
        if status.nodes_without_key == len(self._mover.fleet):
            return [f"[failover] scope: no host has the metadata key {status.scope!r}."]
        if not is_short:
            return []
        if any(map(self._is_beyond_moves, short)):
            advice = "Moving instances cannot fix that: add hosts, or delete instances."
        elif self._mover.moves_left < 1:
            advice = "A higher --max-moves may help."
        elif self._effort <= 0:
            advice = "The search was cut short. After any moves that it found, plan again."
        else:
            advice = "No moves were found that help: add hosts, or delete instances."
        return [f"{status.shortfall_in_words()} {advice}"]

    def _short_in_scope(self) -> list[Domain]:
        """Returns the short domains that the plan is about, the worst first."""
        scope = self._mover.scope
        short = (x for x in self._reserve.short if any(scope[node.row] for node in x.nodes))
        return sorted(short, key=lambda x: (x.fallbacks.shortfall, x.name), reverse=True)

    def _is_beyond_moves(self, domain: Domain) -> bool:
        """An instance that leaves the domain takes as much room elsewhere as it needed."""
        room = self._reserve.room
        return lacks_room_in_all(domain, domain.fallbacks, room, room.usable)

    def _best_moves(self, domain: Domain, need: Need, before: tuple[int, int]) -> list[Move]:
        """Returns the cheapest moves that it finds to lower the shortfall. They are not made."""
        mover = self._mover
        if self._effort <= 0 or not any(shortfall(mover)) or need not in domain.fallbacks.homeless:
            return []
        reason = f"makes room for {name_of(domain, self._reserve.scope)} to fail"
        # Others may leave a node that the domain could use, or its own instances may leave it.
        sources = [
            (mover.guests.on([node]), ~mover.fleet.mask_of([node]))
            for node in self._nearest_misses(domain, need)
        ]
        sources.append((self._competitors(domain, need), ~mover.fleet.mask_of(domain.nodes)))
        own_before, found = domain.fallbacks.shortfall, list[list[Move]]()
        for guests, targets in sources:
            for is_largest_first in False, True:
                in_order = sorted(guests, key=lambda x: (x.ram, x.uuid), reverse=is_largest_first)
                requests = [MoveRequest(guest, reason, targets) for guest in in_order]
                most = min(map(len, found), default=_MOST_MOVES + 1) - 1
                if moves := self._until_better(requests, most, domain, own_before, before):
                    found.append(moves)
        return min(found, key=cost, default=[])

    def _competitors(self, domain: Domain, need: Need) -> list[Guest]:
        """Returns the domain's guests that compete for the nodes which the need could use."""
        needs = self._reserve.domains.needs_in(domain)
        kinds = {x.kind for x in domain.needs if (x.kind.suitable & need.kind.suitable).any()}
        guests = self._mover.guests.on(domain.nodes)
        return [x for x in guests if x.uuid in needs and needs[x.uuid].kind in kinds]

    def _nearest_misses(self, domain: Domain, need: Need) -> list[HostState]:
        """Returns the nodes that lack least for one more of the need, beside the domain's load."""
        room, fleet = self._reserve.room, self._mover.fleet
        lack = np.zeros(len(fleet))
        for resource, amount in need.kind.amounts[True].items():
            left = room.free(resource).copy()
            for node, load in domain.fallbacks.loads.items():
                left[node.row] -= load.amounts.get(resource, 0)
            lack += np.maximum(1 - left / amount, 0)
        elsewhere = room.usable & ~fleet.mask_of(domain.nodes)
        rows = np.flatnonzero(domain.fallbacks.wanted[need] & elsewhere)
        rows = rows[np.lexsort((fleet.name_rank[rows], lack[rows]))]
        return [fleet.nodes[row] for row in rows[:_NODES_TRIED]]

    def _until_better(
        self,
        requests: list[MoveRequest],
        most: int,
        domain: Domain,
        own_before: tuple[int, int],
        before: tuple[int, int],
    ) -> list[Move]:
        """Tries the moves in turn, and returns those made by the time the shortfall is lower."""
        mover, reserve = self._mover, self._reserve
        # The other domains are looked at only once this one has gained, which saves time.
        with mover.trial() as trial, mover.ignoring_reserve():
            for request in requests:
                if len(trial.moves) >= most or self._effort <= 0:
                    break
                self._effort -= _EFFORT_OF_A_MOVE
                if not move_directly(mover, request, tightest):
                    continue
                self._effort -= len(domain.needs) + len(domain.fallbacks.loads)
                if reserve.packed(domain, mover.draft.now).shortfall[::-1] < own_before[::-1]:
                    self._effort -= sum(len(each.needs) for each in reserve.short)
                    if shortfall(mover) < before:
                        return trial.moves
        return []
