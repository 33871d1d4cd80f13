"""Searches for the cheapest way to move a few guests, when bystanders must make room first.

When a node refuses a guest, some other guests are *blockers*: the node's own if it is full, or the
guest's fellow members if a group's policy is in the way. A blocker needs a target in turn. The
search is depth-first with iterative deepening: each round allows one more bystander.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scheduler_worker.engine.filters.inventory import ResourceFilter
from scheduler_worker.planning.moves.choosing import best_targets
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.moving import Move, Mover, MoveRequest, cost, groups_of
from scheduler_worker.plugin import Column, HostState, Search
from scheduler_worker.state.topology.occupancy import Locator

# This many nodes are tried for one guest. In a smaller fleet, the search leaves out no node.
_MAX_TARGETS = 16
# Once the search has a plan with a soft penalty, it takes at most this many more decisions to find
# a better one.
_EFFORT_FOR_SOFT_RULES = 200


class _Task(NamedTuple):
    """A move that the search has yet to make."""

    move_request: MoveRequest
    # This node is being cleared for the guest. If it is None, any node will do.
    target: HostState | None = None


def clear_way(
    mover: Mover, move_requests: Sequence[MoveRequest], bystanders: int, effort: int
) -> list[Move] | None:
    """Returns moves that meet all the requests, or None. The draft is left as it was.

    The rounds allow up to `bystanders` bystanders, and each may take `effort` decisions. If they
    fail for a single guest, a node is cleared greedily, which may move more bystanders than that.
    """
    if exceeds_free_room(mover, move_requests):
        return None
    for allowed in range(int(min(bystanders, mover.moves_left - len(move_requests))) + 1):
        this_round = _Round(mover, effort)
        this_round.run([_Task(each) for each in move_requests], allowed, 0)
        if this_round.best is not None:
            return this_round.best
    if bystanders and len(move_requests) == 1:
        return _Round(mover, effort).evict_for(move_requests[0])
    return None


def exceeds_free_room(mover: Mover, move_requests: Sequence[MoveRequest]) -> bool:
    """Tells whether the guests from outside the usable nodes need more than those have free.

    No search can succeed then, because moving bystanders does not add to the total of free room.
    """
    sources = ((each.guest, mover.node_of(each.guest)) for each in move_requests)
    demands = [
        x.request.demand for x, source in sources if not (source and mover.usable[source.row])
    ]
    return any(
        sum(
            each.resources.get(step.resource, 0)
            for each in demands
            if not each.resources_without_pcpu
        )
        > step.resource_usage(mover.fleet).free[mover.usable].clip(min=0).sum()
        for first in move_requests[:1]
        for step in mover.chain(first.guest).steps
        if isinstance(step, ResourceFilter)
    )


def _eviction(blocker: Guest, blocked: MoveRequest, node: HostState) -> MoveRequest:
    """Returns the request that moves a blocker, so that the blocked guest can go to the node."""
    guest = blocked.guest
    reason = f"makes way for {'the request' if guest.is_new else guest.uuid} on {node.host}"
    # A member must not leave the domain in which its group is being gathered.
    shares_a_group = not set(groups_of(guest)).isdisjoint(groups_of(blocker))
    return MoveRequest(blocker, reason, blocked.within if shares_a_group else None)


class _Round:
    """One depth-first search. `best` is the cheapest complete plan that it has found."""

    def __init__(self, mover: Mover, effort: int) -> None:
        self._mover = mover
        self._effort = effort
        self._start = len(mover.moves)
        self.best: list[Move] | None = None
        self._best_penalty, self._best_ram = math.inf, math.inf

    def run(self, tasks: list[_Task], bystanders: int, ram: int) -> None:
        """Tries each way to do the first task, and goes on to the others.

        `bystanders` more of them may move. `ram` is the RAM of the bystanders chosen so far.
        """
        mover = self._mover
        if not tasks:
            self._record(mover.moves[self._start :], ram)
            return
        self._effort -= 1
        (move_request, target), *rest = tasks
        guest, search = move_request.guest, mover.search(move_request)
        if target and not search.candidates[target.row]:
            self._unblock(tasks, target, bystanders, ram)
            return
        for node in [target] if target else best_targets(mover, guest, search, _MAX_TARGETS):
            if self._is_worth_trying(ram):
                with mover.trial():
                    if mover.move(move_request, node):
                        self.run(rest, bystanders, ram)
        if not target and (bystanders or guest.request.group):
            for rank, node in enumerate(self._nearest_misses(move_request, search)):
                # Until there is a plan, the very first guest may try any number of nodes.
                is_unlimited = len(mover.moves) == self._start and not ram and not self.best
                if not self._is_worth_trying(ram) or (rank >= _MAX_TARGETS and not is_unlimited):
                    break
                self._unblock([_Task(move_request, node), *rest], node, bystanders, ram)

    def _record(self, moves: list[Move], ram: int) -> None:
        """Keeps a complete plan if it is the best so far."""
        _, penalty, _ = cost(moves)
        if (penalty, ram) < (self._best_penalty, self._best_ram):
            self.best, self._best_penalty, self._best_ram = moves, penalty, ram
        if penalty:
            self._effort = min(self._effort, _EFFORT_FOR_SOFT_RULES)

    def evict_for(self, move_request: MoveRequest) -> list[Move] | None:
        """Clears a node greedily, for when a few bystanders are not enough.

        Each bystander must find a target directly. Several nodes are tried, and the cheapest wins.
        """
        mover, plans = self._mover, []
        misses = self._nearest_misses(move_request, mover.search(move_request))
        for node in itertools.islice(misses, _MAX_TARGETS):
            with mover.trial():
                while mover.moves_left >= 1 and self._effort > 0:
                    if mover.search(move_request).candidates[node.row]:
                        if mover.move(move_request, node):
                            plans.append(mover.moves[self._start :])
                        break
                    if not self._evict_one(move_request, node):
                        break
        return min(plans, key=cost, default=None)

    def _evict_one(self, move_request: MoveRequest, node: HostState) -> bool:
        """Moves the smallest blocker that frees enough, or else the largest. Tells if one moved."""
        mover, guest = self._mover, move_request.guest
        excluded = {guest, *(move.guest for move in mover.moves[self._start :])}
        sufficient = self._blockers(guest, node, 1, excluded)
        helpful = self._blockers(guest, node, len(node.instances), excluded)
        for blocker in (*sufficient, *reversed(helpful)):
            self._effort -= 1
            eviction = _eviction(blocker, move_request, node)
            for target in best_targets(mover, blocker, mover.search(eviction)):
                if mover.move(eviction, target):
                    return True
        return False

    def _unblock(self, tasks: list[_Task], node: HostState, bystanders: int, ram: int) -> None:
        """For each guest that keeps the first task's off the node, searches on with it in front."""
        blocked = tasks[0].move_request
        excluded = {move.guest for move in self._mover.moves[self._start :]}
        excluded.update(task.move_request.guest for task in tasks if task.target)
        waiting = {task.move_request.guest: task for task in tasks}
        self._effort -= 1
        for blocker in self._blockers(blocked.guest, node, bystanders, excluded):
            if task := waiting.get(blocker):
                # This blocker has to move anyway, so it does not count as a bystander.
                if self._is_worth_trying(ram):
                    self.run([task, *(each for each in tasks if each is not task)], bystanders, ram)
            elif bystanders and self._is_worth_trying(ram + blocker.ram):
                eviction = _Task(_eviction(blocker, blocked, node))
                self.run([eviction, *tasks], bystanders - 1, ram + blocker.ram)

    def _is_worth_trying(self, ram: int) -> bool:
        """Tells whether effort is left, and bystanders with this much RAM could beat `best`."""
        return self._effort > 0 and (ram < self._best_ram or self._best_penalty > 0)

    def _nearest_misses(self, move_request: MoveRequest, search: Search) -> Iterator[HostState]:
        """Returns the refused nodes that might be cleared, those that lack the least first."""
        fleet, needs = search.fleet, move_request.guest.request.demand.resources
        clearable = self._mover.search(move_request, if_cleared=True).candidates
        rows = np.flatnonzero(clearable & ~search.candidates)
        lack: Column = np.zeros(len(rows))
        for resource, amount in needs.items():
            lack += np.maximum(1 - fleet.resource_usage(resource).free[rows] / amount, 0)
        return (fleet.nodes[row] for row in rows[np.argsort(lack, kind="stable")])

    def _blockers(
        self, guest: Guest, node: HostState, bystanders: int, excluded: set[Guest]
    ) -> list[Guest]:
        """Returns the guests whose leaving may satisfy the first step that refuses the node.

        The smallest come first. If a resource is short, a guest is returned only if it frees enough
        together with `bystanders - 1` others.
        """
        mover, fleet, request = self._mover, self._mover.fleet, guest.request
        if not (step := mover.first_refusal(guest, node)):
            return []
        if step.looks_across_nodes:
            members = Locator(mover.draft.cache).members(request.group) if request.group else {}
            found = [mover.guests.get(uuid, nodes[0]) for uuid, nodes in members.items()]
        else:
            found = mover.guests.on([node])
        found = [each for each in found if not (mover.why_immovable(each) or each in excluded)]
        if isinstance(step, ResourceFilter):
            size = {
                each: node.resources_for(each.request.demand).get(step.resource, 0)
                for each in (guest, *found)
            }
            lack = size.pop(guest) - step.resource_usage(fleet).free[node.row]
            others = sum(sorted(size.values(), reverse=True)[: max(bystanders - 1, 0)])
            found = [each for each in found if size[each] and size[each] + others >= lack > 0]
        if not request.hardware and not step.looks_across_nodes:
            # Identical guests free the same room here, so only one of each kind need be tried.
            found = list({each.placement_key: each for each in reversed(found)}.values())
        return sorted(found, key=lambda each: (each.ram, each.uuid))
