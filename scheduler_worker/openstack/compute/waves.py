"""Runs one wave of moves, each as soon as its hosts are free."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from oslo_utils.units import Mi

from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.model.maintenance import StartedMove
from scheduler_worker.model.text import duration, ram_size
from scheduler_worker.openstack.compute.api import CloudApi
from scheduler_worker.openstack.compute.evacuation import Evacuation
from scheduler_worker.openstack.compute.progress import Progress
from scheduler_worker.openstack.compute.retry import Retrier
from scheduler_worker.openstack.compute.transfer import Circumstances, State, Transfer
from scheduler_worker.planning.moves.plan import PlannedMove

PROGRESS_SECONDS = 30


class Limits(NamedTuple):
    moves_at_once: int
    # A host sends this many servers at a time, and receives as many. Nova's default is one.
    moves_per_host: float
    # The executor gives up on a server that is moving, or busy otherwise, for this long.
    seconds_for_a_move: float


class Turn(Protocol):
    """The right to move servers, which one command has at a time."""

    # The last command to have the turn started these moves, and did not see them to their end.
    inherited: Sequence[StartedMove]

    def record(self, moves: Sequence[StartedMove]) -> None:
        """Stores which moves are under way. Raises if the turn has been lost."""


def transfer_for(cloud: CloudApi, move: PlannedMove, circumstances: Circumstances) -> Transfer:
    return (Evacuation if move.kind == "evacuate" else Transfer)(cloud, move, circumstances)


class WaveRunner:
    """A move that fails holds up no other, unless it leaves its server in ERROR."""

    def __init__(
        self, cloud: CloudApi, turn: Turn, limits: Limits, retry: Retrier, progress: Progress
    ) -> None:
        self._cloud = cloud
        self._turn = turn
        self._limits = limits
        self._retry = retry
        self._progress = progress
        # These say when each transfer entered its state, and when its progress was last shown.
        self._state_since: dict[Transfer, float] = {}
        self._shown_at: dict[Transfer, float] = {}
        # These are followed to their end beside our own, and are never started again.
        self.inherited = [
            transfer_for(
                cloud,
                PlannedMove(each.instance, each.source, each.target, kind=each.kind),
                Circumstances(is_replanned=True),
            )
            for each in turn.inherited
        ]

    def run(self, wave: list[Transfer]) -> bool:
        """Runs one wave's moves or, if it has none, waits for the inherited ones.

        Returns whether it is safe to go on. It is not once a move has left its server in ERROR, as
        the next might do the same.
        """
        ours = {each.move.instance for each in wave}
        inherited = [each for each in self.inherited if each.move.instance not in ours]
        # An earlier run may have left moves under way. They are found before any new one starts.
        for transfer in inherited:
            self._advance(transfer, may_start=False, is_quiet=transfer.state is State.WAITING)
        for transfer in wave:
            self._advance(transfer, may_start=False)
        while True:
            is_safe = not any(each.left_server_in_error for each in (*inherited, *wave))
            self.inherited = [each for each in inherited if each.state is State.MOVING]
            moving = [*self.inherited, *(each for each in wave if each.state is State.MOVING)]
            for transfer in wave if is_safe else ():
                if self._may_start(transfer, moving):
                    self._record([*moving, transfer])
                    self._advance(transfer, may_start=True)
                    if transfer.state is State.MOVING:
                        moving.append(transfer)
            awaited = (State.MOVING, State.BUSY, State.WAITING) if is_safe else (State.MOVING,)
            if not any(each.state in awaited for each in wave or self.inherited):
                self._record(self.inherited)
                return is_safe
            self._retry.pause()
            for transfer in *moving, *(x for x in wave if is_safe and x.state is State.BUSY):
                self._advance(transfer, may_start=False)

    def _record(self, transfers: list[Transfer]) -> None:
        moves = (each.move for each in transfers)
        started = [StartedMove(x.instance, x.source, x.target, x.kind) for x in moves]
        self._retry(self._turn.record, started)

    def _may_start(self, transfer: Transfer, moving: list[Transfer]) -> bool:
        if transfer.state is not State.WAITING:
            return False
        ours, others = transfer.move, [each.move for each in moving]
        receiving = sum(each.target == ours.target for each in others)
        # A dead host does no work, so any number of its servers can be evacuated at once.
        sending = sum(each.source == ours.source for each in others if ours.kind != "evacuate")
        limits = self._limits
        return (
            len(moving) < limits.moves_at_once and max(receiving, sending) < limits.moves_per_host
        )

    def _advance(self, transfer: Transfer, may_start: bool, is_quiet: bool = False) -> None:
        """With `is_quiet`, nothing is said of a transfer that turns out not to be moving."""
        before = transfer.state
        try:
            self._retry(lambda: transfer.advance(self._retry.now(), may_start))
        except SchedulerUnavailable as error:
            # If this call works, the trouble is limited to one server or its cell. If it raises,
            # the whole run ends.
            self._cloud.services()
            transfer.fail(f"its state is not known. {error}", is_final=True)
        now = self._retry.now()
        if transfer.state is State.WAITING or (is_quiet and transfer.state is not State.MOVING):
            return
        if transfer.state is not before:
            self._state_since[transfer] = now
            self._show(transfer, transfer.detail)
        elif (seconds := now - self._state_since[transfer]) >= self._limits.seconds_for_a_move:
            transfer.give_up(seconds)
            self._show(transfer, transfer.detail)
        elif now - self._shown_at[transfer] >= PROGRESS_SECONDS:
            self._show_slow(transfer, seconds)

    def _show_slow(self, transfer: Transfer, seconds: float) -> None:
        detail = f"after {duration(seconds)}, {transfer.detail}"
        if left := self._retry(self._cloud.memory_left_to_copy, transfer.move.instance):
            mb_left = left / Mi
            self._show(transfer, f"{detail}, with {ram_size(mb_left)} of memory left", mb_left)
        else:
            self._show(transfer, detail)

    def _show(self, transfer: Transfer, detail: str, mb_left: float | None = None) -> None:
        self._shown_at[transfer] = self._retry.now()
        self._progress.show(transfer, detail, mb_left)
