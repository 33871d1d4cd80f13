"""Carries out a plan through Nova's API, wave by wave."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from scheduler_worker.model.errors import InvalidRequest, SchedulerUnavailable
from scheduler_worker.openstack.compute import goal_check
from scheduler_worker.openstack.compute.api import CloudApi
from scheduler_worker.openstack.compute.retry import Retrier
from scheduler_worker.openstack.compute.transfer import State, Transfer
from scheduler_worker.planning.moves.plan import Plan

PROGRESS_SECONDS = 30
_WRONG_CLOUD = "Check that the credentials and the region are those of the plan's cloud."


class Limits(NamedTuple):
    moves_at_once: int
    # The executor gives up on a server that is moving, or busy otherwise, for this long.
    seconds_for_a_move: float


class Executor:
    """Runs a plan's moves, and reports their progress through `say`.

    A host sends one server at a time, which is Nova's default limit, and receives one at a time. A
    move that fails holds up no other, unless it leaves its server in ERROR. No move is forced, so
    the scheduler refuses one that depended on a move that failed.
    """

    def __init__(
        self, cloud: CloudApi, plan: Plan, limits: Limits, say: Callable[[str], None]
    ) -> None:
        self._cloud = cloud
        self._plan = plan
        self._limits = limits
        self._say = say
        self._retry = Retrier(say)
        # These say when each transfer entered its state, and when its progress was last shown.
        self._state_since: dict[Transfer, float] = {}
        self._shown_at: dict[Transfer, float] = {}
        self._transfers: list[Transfer] = []
        # Every line of progress gives the number of these, so they are not counted afresh for each.
        self._done: set[Transfer] = set()
        targets: dict[str, list[str]] = defaultdict(list)
        in_order = sorted(plan.moves, key=lambda move: move.wave)
        for move in in_order:
            targets[move.instance].append(move.target)
        for move in in_order:
            later = targets[move.instance] = targets[move.instance][1:]
            self._transfers.append(Transfer(cloud, move, later, plan.drain))

    @property
    def is_complete(self) -> bool:
        return len(self._done) == len(self._transfers)

    def summary(self) -> str:
        done = f"{len(self._done)} of {len(self._transfers)} moves are done"
        if self.is_complete:
            return f"{done}."
        failed, moving = self._count(State.FAILED), self._count(State.MOVING)
        advice = "Each failure says what to do" if failed else "Run this again to go on"
        return f"{done}, {failed} failed and {moving} under way. {advice}."

    def check(self) -> None:
        """Raises InvalidRequest if the plan was made for another cloud. It changes nothing."""
        moves, retry = self._plan.moves, self._retry
        hosts = {*self._plan.drain, *(m.source for m in moves), *(m.target for m in moves)}
        if unknown := hosts - retry(self._cloud.services).keys():
            raise InvalidRequest(
                f"Nova lists no host named {', '.join(sorted(unknown))}. {_WRONG_CLOUD} "
                "A cell that is down has this effect too."
            )
        if planned := set(self._plan.node_uuids):
            found = (retry(self._cloud.occupancy, host).node_uuids for host in self._plan.drain)
            if planned.difference(*found):
                raise InvalidRequest(
                    f"These are other hosts than the plan's, with the same names. {_WRONG_CLOUD}"
                )
        if moves and not any(retry(self._cloud.server, move.instance) for move in moves):
            raise InvalidRequest(
                f"Nova knows none of the plan's servers. {_WRONG_CLOUD} "
                "If they have all been deleted, plan again."
            )

    def run(self) -> None:
        for host in self._plan.drain:
            self._retry(self._disable, host)
        for _, wave in itertools.groupby(self._transfers, lambda each: each.move.wave):
            if not self._run_wave(list(wave)):
                self._say("A move left its server in ERROR, so no more were started.")
                return

    def whats_left(self) -> list[str]:
        """Asks Nova whether the plan's goal is reached. Returns a sentence for each shortfall."""
        still_open = [
            f"Nova disables only whole hosts, so the node {node} may be given new servers."
            for node in self._plan.drain_nodes
        ]
        if self._plan.drain:
            return goal_check.why_not_drained(self._cloud, self._plan, self._retry) + still_open
        done = [each.move for each in self._transfers if each.state is State.DONE]
        stuck = [
            f"{each.instance} is stuck: {each.reason}" if each.instance else each.reason
            for each in self._plan.stuck
        ]
        return [*goal_check.misplaced_servers(self._cloud, done, self._retry), *stuck, *still_open]

    def _count(self, state: State) -> int:
        return sum(each.state is state for each in self._transfers)

    def _disable(self, host: str) -> None:
        if (service := self._cloud.service(host)).status != "disabled":
            self._cloud.disable(service, "drained by scheduler-manage")
            self._say(f"Disabled {host}.")

    def _run_wave(self, wave: list[Transfer]) -> bool:
        """Runs one wave's moves, and returns whether it is safe to go on.

        It is not safe once a move has left its server in ERROR, as the next might do the same.
        """
        # An earlier run may have left moves under way. They are found before any new one starts.
        for transfer in wave:
            self._advance(transfer, may_start=False)
        while True:
            is_safe = not any(each.left_server_in_error for each in wave)
            moving = [each for each in wave if each.state is State.MOVING]
            for transfer in wave if is_safe else ():
                if self._may_start(transfer, moving):
                    self._advance(transfer, may_start=True)
                    if transfer.state is State.MOVING:
                        moving.append(transfer)
            busy = [each for each in wave if is_safe and each.state is State.BUSY]
            if not (moving or busy):
                return is_safe
            self._retry.pause()
            for transfer in *moving, *busy:
                self._advance(transfer, may_start=False)

    def _may_start(self, transfer: Transfer, moving: list[Transfer]) -> bool:
        if transfer.state is not State.WAITING or len(moving) >= self._limits.moves_at_once:
            return False
        ours, others = transfer.move, (each.move for each in moving)
        return not any(ours.source == each.source or ours.target == each.target for each in others)

    def _advance(self, transfer: Transfer, may_start: bool) -> None:
        before = transfer.state
        try:
            self._retry(lambda: transfer.advance(self._retry.now(), may_start))
        except SchedulerUnavailable as error:
            # If this call works, the trouble is limited to one server or its cell. If it raises,
            # the whole run ends.
            self._cloud.services()
            transfer.fail(f"its state is not known. {error}")
        now = self._retry.now()
        if transfer.state is State.WAITING:
            return
        if transfer.state is State.DONE:
            self._done.add(transfer)
        if transfer.state is not before:
            self._state_since[transfer] = now
            self._show_progress(transfer, transfer.detail)
        elif (seconds := now - self._state_since[transfer]) >= self._limits.seconds_for_a_move:
            transfer.give_up(seconds)
            self._show_progress(transfer, transfer.detail)
        elif now - self._shown_at[transfer] >= PROGRESS_SECONDS:
            self._show_progress(
                transfer, f"after {seconds:.0f} s, {self._retry(transfer.progress)}"
            )

    def _show_progress(self, transfer: Transfer, detail: str) -> None:
        move, state = transfer.move, transfer.state.value
        self._shown_at[transfer] = self._retry.now()
        self._say(
            f"[{len(self._done)}/{len(self._transfers)}] "
            f"{move.instance} {move.source} -> {move.target}: "
            + (f"{state}: {detail}" if detail else state)
        )
