"""The cheapest way to place a few guests, when others must first get out of their way.

A guest that a node refuses names its blockers: the node's guests if it is full, its own group if
a rule is in the way. A blocker needs a node in turn. One more such move is allowed each round.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from scheduler_worker.engine.filters.inventory import ResourceFilter
from scheduler_worker.planning.moves.choosing import best_targets
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Move, Mover, MoveRequest, cost, groups_of
from scheduler_worker.plugin import Column, HostState, Search
from scheduler_worker.state.topology.occupancy import Locator

# How many nodes are tried for one guest. In a smaller fleet the search leaves out nothing.
WIDTH = 16
# In decisions: how long the search goes on for a way that breaks no soft rule, once it has a way.
_EFFORT_FOR_SOFT_RULES = 200

# A move that is wanted, and the node that is being cleared for it.
_Task = tuple[MoveRequest, HostState | None]


def clear_way(
    mover: Mover, pending: Sequence[MoveRequest], bystanders: int, effort: int
) -> list[Move] | None:
    """Leaves the draft as it was. `effort` is how many decisions each round may take."""
    if exceed_the_totals(mover, pending):
        return None
    for spare in range(int(min(bystanders, mover.moves_left - len(pending))) + 1):
        booking = _Round(mover, effort)
        booking.run([(wanted, None) for wanted in pending], spare, 0)
        if booking.best is not None:
            return booking.best
    return _Round(mover, effort).evict_for(pending[0]) if bystanders and len(pending) == 1 else None


def exceed_the_totals(mover: Mover, pending: Sequence[MoveRequest]) -> bool:
    """Bystanders only shift the free room about, so it must suffice for those from outside."""
    homes = ((wanted.guest, mover.node_of(wanted.guest)) for wanted in pending)
    demands = [guest.request.demand for guest, home in homes if not (home and mover.open[home.row])]
    return any(
        sum(
            each.resources.get(step.resource, 0)
            for each in demands
            if not each.resources_without_pcpu
        )
        > step.resource_usage(mover.fleet).free[mover.open].clip(min=0).sum()
        for wanted in pending[:1]
        for step in mover.chain(wanted.guest).steps
        if isinstance(step, ResourceFilter)
    )


def _making_way(blocker: Guest, wanted: MoveRequest, node: HostState) -> MoveRequest:
    guest = wanted.guest
    reason = f"makes way for {'the request' if guest.is_new else guest.uuid} on {node.host}"
    # A member must not leave the domain in which its group is being gathered.
    is_fellow = not set(groups_of(guest)).isdisjoint(groups_of(blocker))
    return MoveRequest(blocker, reason, wanted.within if is_fellow else None)


class _Round:
    def __init__(self, mover: Mover, effort: int) -> None:
        self._mover = mover
        self._effort = effort
        self._start = len(mover.moves)
        self.best: list[Move] | None = None
        self._best_harm, self._best_ram = math.inf, math.inf

    def run(self, tasks: list[_Task], spare: int, ram: int) -> None:
        """`spare` more bystanders may move, and those so far have `ram`."""
        mover = self._mover
        if not tasks:
            self._note(mover.moves[self._start :], ram)
            return
        self._effort -= 1
        (wanted, target), *rest = tasks
        search = mover.search(wanted)
        if target and not search.candidates[target.row]:
            self._unblock(tasks, target, spare, ram)
            return
        for node in [target] if target else best_targets(mover, wanted.guest, search, WIDTH):
            if self._is_worth_trying(ram):
                with mover.trial():
                    mover.move(wanted, node)
                    self.run(rest, spare, ram)
        if not target and (spare or wanted.guest.request.group):
            for rank, node in enumerate(self._nearest_misses(wanted, search)):
                is_first_task = len(mover.moves) == self._start and not ram and not self.best
                if not self._is_worth_trying(ram) or (rank >= WIDTH and not is_first_task):
                    break
                self._unblock([(wanted, node), *rest], node, spare, ram)

    def _note(self, moves: list[Move], ram: int) -> None:
        _, harm, _ = cost(moves)
        if (harm, ram) < (self._best_harm, self._best_ram):
            self.best, self._best_harm, self._best_ram = moves, harm, ram
        if harm:
            self._effort = min(self._effort, _EFFORT_FOR_SOFT_RULES)

    def evict_for(self, wanted: MoveRequest) -> list[Move] | None:
        """For when a few bystanders are not enough: clear a node greedily, with no detours."""
        mover, plans = self._mover, []
        for node in itertools.islice(self._nearest_misses(wanted, mover.search(wanted)), WIDTH):
            with mover.trial():
                while mover.moves_left >= 1 and self._effort > 0:
                    if mover.search(wanted).candidates[node.row]:
                        mover.move(wanted, node)
                        plans.append(mover.moves[self._start :])
                        break
                    if not self._evict_one(wanted, node):
                        break
        return min(plans, key=cost, default=None)

    def _evict_one(self, wanted: MoveRequest, node: HostState) -> bool:
        """The smallest that is enough or, if none is, the largest."""
        mover, guest = self._mover, wanted.guest
        busy = {guest, *(move.wanted.guest for move in mover.moves[self._start :])}
        enough, any_ = (self._blockers(guest, node, n, busy) for n in (1, len(node.instances)))
        for blocker in (*enough, *reversed(any_)):
            self._effort -= 1
            eviction = _making_way(blocker, wanted, node)
            for target in best_targets(mover, blocker, mover.search(eviction)):
                mover.move(eviction, target)
                return True
        return False

    def _unblock(self, tasks: list[_Task], node: HostState, spare: int, ram: int) -> None:
        guest = tasks[0][0].guest
        busy = {move.wanted.guest for move in self._mover.moves[self._start :]}
        busy.update(wanted.guest for wanted, target in tasks if target)
        waiting = {task[0].guest: task for task in tasks}
        self._effort -= 1
        for blocker in self._blockers(guest, node, spare, busy):
            if task := waiting.get(blocker):  # it has to move anyway, so it only goes first
                if self._is_worth_trying(ram):
                    self.run([task, *(each for each in tasks if each is not task)], spare, ram)
            elif spare and self._is_worth_trying(ram + blocker.ram):
                wanted = _making_way(blocker, tasks[0][0], node)
                self.run([(wanted, None), *tasks], spare - 1, ram + blocker.ram)

    def _is_worth_trying(self, ram: int) -> bool:
        return self._effort > 0 and (ram < self._best_ram or self._best_harm > 0)

    def _nearest_misses(self, wanted: MoveRequest, now: Search) -> Iterator[HostState]:
        """The nodes that might be cleared for it, those that lack the least first."""
        fleet, needs = now.fleet, wanted.guest.request.demand.resources
        rows = np.flatnonzero(self._mover.search(wanted, ever=True).candidates & ~now.candidates)
        lack: Column = np.zeros(len(rows))
        for resource, amount in needs.items():
            lack += np.maximum(1 - fleet.resource_usage(resource).free[rows] / amount, 0)
        return (fleet.nodes[row] for row in rows[np.argsort(lack, kind="stable")])

    def _blockers(self, guest: Guest, node: HostState, spare: int, busy: set[Guest]) -> list[Guest]:
        """Those whose leaving may overcome the first step that refuses, the smallest first."""
        mover, fleet, request = self._mover, self._mover.fleet, guest.request
        if not (step := mover.first_refusal(guest, node)):
            return []
        if step.looks_across_nodes:
            finder = Locator(mover.draft.cache)
            members = finder.members(request.group) if request.group else {}
            found = [mover.guests.get(uuid, place[0]) for uuid, place in members.items()]
        else:
            found = mover.guests.on([node])
        found = [each for each in found if not (mover.why_fixed(each) or each in busy)]
        if isinstance(step, ResourceFilter):
            size = {
                each: node.resources_for(each.request.demand).get(step.resource, 0)
                for each in (guest, *found)
            }
            lack = size.pop(guest) - step.resource_usage(fleet).free[node.row]
            others = sum(sorted(size.values(), reverse=True)[: max(spare - 1, 0)])
            found = [each for each in found if size[each] and size[each] + others >= lack > 0]
        if not request.hardware and not step.looks_across_nodes:  # then equal guests are as good
            found = list({each.kind: each for each in reversed(found)}.values())
        return sorted(found, key=lambda each: (each.ram, each.uuid))
