"""Chooses the nodes that are to stay in use, and moves the guests of all the others onto them."""

import functools
from collections import deque
from collections.abc import Hashable, Sequence

import numpy as np

from scheduler_worker.model import progress
from scheduler_worker.model.report import DISK_GB, MEMORY_MB, VCPU
from scheduler_worker.planning.moves.guests import unlisted
from scheduler_worker.planning.moves.moving import Mover, MoveRequest
from scheduler_worker.planning.moves.relocation import Difficulty, move_directly, tightest
from scheduler_worker.plugin import Column, HostState, Mask
from scheduler_worker.state.columns.table import Rows

# The nodes to keep are chosen at most `_TRIES` times. After each of the first `_EXCHANGES` failures
# some of them are exchanged for others, and after later ones nodes are only added.
_EXCHANGES, _TRIES = 3, 8
# A packing of more guests than this is long, and is mended where a short one would start again.
SHORT_PACKING = 500
# A long packing empties so many nodes at a time.
_BATCH = 16
# A guest is choosy if it could use less than this share of the kept nodes.
_FEW_TARGETS = 1 / 4
# Mending may undo at most this share of a packing's moves in all.
_MOST_UNDONE = 1 / 2


def nodes_in_use(mover: Mover) -> Mask:
    return mover.usable & (mover.fleet.figures.num_instances > 0)


def cannot_be_emptied(mover: Mover, node: HostState) -> bool:
    return bool(unlisted(node)) or any(map(mover.why_immovable, mover.guests.on([node])))


def capacity_shares(mover: Mover) -> Column:
    """Returns the share of the whole load that each node could hold, by its scarcest resource."""
    usages = [mover.fleet.resource_usage(resource) for resource in (VCPU, MEMORY_MB, DISK_GB)]
    shares = [each.limit / max(each.used[mover.usable].sum(), 1e-9) for each in usages]
    return np.array(shares).min(axis=0)  # type: ignore[no-any-return]


class Repacker:
    """Packs the usable nodes. Each call must find the draft as it was when this was built."""

    def __init__(self, mover: Mover) -> None:
        self._mover = mover
        self._in_use = nodes_in_use(mover)
        self._size = capacity_shares(mover)
        self._cannot_be_emptied = functools.cache(functools.partial(cannot_be_emptied, mover))

    def nodes_to_keep(self, order: Rows, needed: Mask | None = None) -> Mask:
        """Returns the needed nodes, those that cannot be emptied, and enough others in order."""
        mover = self._mover
        needed = mover.fleet.mask_of(()) if needed is None else needed
        # Reading guests takes time, so only the nodes that would be emptied are looked at.
        while True:
            others = order[(mover.usable & ~needed)[order]]
            lack = 1 - 1e-9 - self._size[needed].sum()
            count = int(np.searchsorted(self._size[others].cumsum(), lack)) + 1 if lack > 0 else 0
            kept = needed.copy()
            kept[others[:count]] = True
            leaving = mover.nodes_in(self._in_use & ~kept)
            if not (stuck := list(filter(self._cannot_be_emptied, leaving))):
                return kept
            needed = needed | mover.fleet.mask_of(stuck)

    def repack(self, order: Rows, max_nodes: float) -> None:
        """Keeps the first nodes in `order` that can hold everything, and empties all the others.

        It makes no moves if it finds no way, or would start by keeping more than `max_nodes`.
        """
        mover, needed = self._mover, self._mover.fleet.mask_of(())
        # The counts only put the guests in order, so those of the first try will do for the others.
        target_counts: dict[Hashable, int] = {}
        for turn in range(_TRIES):
            kept = self.nodes_to_keep(order, needed)
            leaving = mover.fleet.figures.num_instances[self._in_use & ~kept].sum()
            if kept.sum() > max_nodes or leaving > mover.moves_left:
                return
            with mover.trial() as trial:
                packing = _Packing(mover, kept, order, target_counts)
                if packing.run(may_stop_early=turn < _EXCHANGES):
                    trial.keep()
                    return
            # An exchange is a gamble, which is not worth losing most of a long packing again.
            is_cheap = len(trial.moves) <= max(SHORT_PACKING, leaving / 2)
            exchanges = turn < _EXCHANGES and is_cheap
            needed = needed | (packing.kept & ~kept) if exchanges else packing.kept


class _Packing:
    """One try at moving the guests of all other nodes onto the kept ones.

    If a guest fits on none, one more node is kept, which may be the guest's own. Any moves off that
    node are then wasted, so the try fails unless they can be undone.
    """

    def __init__(
        self, mover: Mover, kept: Mask, order: Rows, target_counts: dict[Hashable, int]
    ) -> None:
        self.kept = kept.copy()
        self._mover = mover
        self._order = order
        leaving = mover.nodes_in(nodes_in_use(mover) & ~kept)
        self._sources = {guest: node for node in leaving for guest in mover.guests.on([node])}
        self._is_long = len(self._sources) > SHORT_PACKING
        self._may_undo = len(self._sources) * _MOST_UNDONE if self._is_long else 0
        # For each node, this is the index of the first move off it, or infinity if there is none.
        self._first_move = np.full(len(kept), np.inf)
        self._target_counts = target_counts

    def run(self, may_stop_early: bool) -> bool:
        """Makes the moves, and tells whether none of them is wasted.

        With `may_stop_early`, a long packing fails as soon as its choosy guests have needed more
        nodes. Little is lost by then, and the next try can do without as many other nodes.
        """
        choosy, others = self._in_order()
        count = self.kept.sum()
        self._move_all(choosy)
        if self._is_long and may_stop_early and self.kept.sum() > count:
            return False
        self._move_all(others)
        return bool(np.isinf(self._first_move[self.kept]).all())

    def _in_order(self) -> tuple[list[MoveRequest], list[MoveRequest]]:
        """Returns the moves of the choosy guests, and then those of the others, hardest first.

        Among guests with as many targets, a long packing takes a batch of nodes at a time, which
        mixes large guests with small ones. Less of one resource is then stranded for lack of
        another. The last batches are the nodes that would best be kept, should more be needed.
        """
        mover, sources = self._mover, self._sources
        requests = [MoveRequest(guest, f"empties {node.host}") for guest, node in sources.items()]
        with mover.with_limits(usable=self.kept):
            rated = {x.guest: Difficulty.of(mover, x, self._target_counts) for x in requests}
        few = self.kept.sum() * _FEW_TARGETS
        choosy = [guest for guest, x in rated.items() if x.has_affinity or -x.scarcity < few]
        # A node is no use as a last resort if one of its guests leaves at the very start.
        is_touched = mover.fleet.mask_of(sources[guest] for guest in choosy)
        last_first = self._order[np.argsort(is_touched[self._order], kind="stable")]
        batches = (np.argsort(last_first) // _BATCH).tolist()

        def urgency(move_request: MoveRequest) -> tuple[bool, int, int, Difficulty]:
            guest, difficulty = move_request.guest, rated[move_request.guest]
            batch = batches[sources[guest].row] if self._is_long else 0
            return difficulty.has_affinity, difficulty.scarcity, batch, difficulty

        requests.sort(key=urgency, reverse=True)
        return requests[: len(choosy)], requests[len(choosy) :]

    def _move_all(self, move_requests: Sequence[MoveRequest]) -> None:
        mover, pending = self._mover, deque(move_requests)
        with progress.task("Packing the instances onto fewer hosts", len(pending)) as task:
            while pending:
                task.done = len(move_requests) - len(pending)
                move_request, index = pending.popleft(), len(mover.moves)
                source = self._sources[move_request.guest]
                if self.kept[source.row]:
                    continue
                with mover.with_limits(usable=self.kept):
                    has_moved = move_directly(mover, move_request, tightest)
                if not has_moved:
                    node = self._one_more_node(move_request, source)
                    self.kept[node.row] = True
                    if undone := self._undo_moves_off(node):
                        pending.extendleft(reversed([*undone, move_request]))
                        continue
                    has_moved = node is not source and mover.move(move_request, node)
                if has_moved:
                    self._first_move[source.row] = min(self._first_move[source.row], index)
                else:
                    self.kept[source.row] = True

    def _one_more_node(self, move_request: MoveRequest, source: HostState) -> HostState:
        """Returns the first node in order that has the guest or would take it."""
        mover = self._mover
        helpful = mover.search(move_request).candidates | mover.fleet.mask_of([source])
        if self._is_long:
            # A node from which no guest has left, or only lately, costs next to nothing to keep.
            intact = helpful & (self._first_move >= len(mover.moves) - SHORT_PACKING)
            helpful = intact if intact.any() else helpful
        return mover.fleet.nodes[int(self._order[helpful[self._order].argmax()])]

    def _undo_moves_off(self, node: HostState) -> list[MoveRequest]:
        """Undoes all moves since the first one off the node, unless they are too many."""
        index = self._first_move[node.row]
        if not 0 < (count := len(self._mover.moves) - index) <= self._may_undo:
            return []
        self._may_undo -= count
        self._first_move[self._first_move >= index] = np.inf
        return [move.request for move in self._mover.undo_from(int(index))]
