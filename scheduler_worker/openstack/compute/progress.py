"""Tells the operator how far the moves have come, and how long the rest may take."""

from collections.abc import Callable, Iterable

from oslo_utils.units import Ki

from scheduler_worker.model.text import duration, ram_size
from scheduler_worker.openstack.compute.transfer import State, Transfer
from scheduler_worker.planning.moves.plan import PlannedMove


class Progress:
    """The estimate supposes that the remaining moves go at the pace of those so far.

    A server's RAM stands for the work of moving it, even where it is the disks that are copied.
    """

    def __init__(self, say: Callable[[str], None], now: Callable[[], float]) -> None:
        self._say = say
        self._now = now
        self.start_afresh()

    def start_afresh(self) -> None:
        self._began_at = self._now()
        self._done = 0
        self._done_mb = 0.0
        self.expect([])

    def expect(self, moves: Iterable[PlannedMove]) -> None:
        """Takes these as all the moves that are yet to be made."""
        self._mb_by_move = {move: float(move.memory_mb or Ki) for move in moves}
        self._total = self._done + len(self._mb_by_move)
        # Every line gives these two sums, so they are not added up afresh for each.
        self._left_mb = sum(self._mb_by_move.values())
        self._to_copy_mb = sum(mb for move, mb in self._mb_by_move.items() if _copies_memory(move))

    def show(self, transfer: Transfer, detail: str, mb_left: float | None = None) -> None:
        """Prints a line on the transfer. `mb_left` is what Nova says that it has yet to copy."""
        move, state = transfer.move, transfer.state
        if move in self._mb_by_move:
            if state in (State.DONE, State.FAILED):
                self._done += state is State.DONE
                self._reduce(move, 0, is_work=transfer.has_moved)
                del self._mb_by_move[move]
            elif mb_left is not None:
                self._reduce(move, mb_left, is_work=True)
        server = f"{move.name} ({move.instance})" if move.name else move.instance
        self._say(
            f"[{self._done}/{self._total}] {server} {move.source} -> {move.target}: {state.value}"
            + (f": {detail}" if detail else "")
            + self._outlook()
        )

    def _reduce(self, move: PlannedMove, to_mb: float, is_work: bool) -> None:
        less = max(self._mb_by_move[move] - to_mb, 0)
        self._mb_by_move[move] -= less
        self._left_mb -= less
        self._to_copy_mb -= less if _copies_memory(move) else 0
        self._done_mb += less if is_work else 0

    def _outlook(self) -> str:
        parts = []
        if self._to_copy_mb >= 1:
            parts.append(f"{ram_size(self._to_copy_mb)} left to copy in all")
        if self._done_mb and self._left_mb >= 1:
            seconds = (self._now() - self._began_at) * self._left_mb / self._done_mb
            parts.append(f"about {duration(seconds)} to go")
        return f" [{', '.join(parts)}]" if parts else ""


def _copies_memory(move: PlannedMove) -> bool:
    return move.kind == "live" and bool(move.memory_mb)
