"""Carries out a saved plan, or pursues a goal by planning again after each wave."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.openstack.compute import goal_check
from scheduler_worker.openstack.compute.api import CloudApi
from scheduler_worker.openstack.compute.attempts import Attempts
from scheduler_worker.openstack.compute.evacuation import why_not_fenced
from scheduler_worker.openstack.compute.goal_check import Shortfall
from scheduler_worker.openstack.compute.progress import Progress
from scheduler_worker.openstack.compute.retry import Retrier
from scheduler_worker.openstack.compute.transfer import Circumstances, State, Transfer
from scheduler_worker.openstack.compute.waves import Limits, Turn, WaveRunner, transfer_for
from scheduler_worker.planning.moves.plan import Plan, PlannedMove
from scheduler_worker.planning.moves.restrictions import Setbacks

# A planner reads the cloud as it is now. It is told what has gone wrong, and the moves so far.
Planner = Callable[[Setbacks, int], Plan]

# With nothing else to do, the executor waits this long for busy servers, such as new ones.
BUSY_SECONDS = 600
# Meanwhile it plans ever less often, as each plan takes a snapshot of the whole fleet.
_LONGEST_PAUSE_SECONDS = 15
_DRAINED = "drained by scheduler-manage"
_WRONG_CLOUD = "Check that the credentials and the region are those of the plan's cloud."


class Outcome(NamedTuple):
    moves: list[PlannedMove]
    # The goal is true if there are none of these.
    shortfalls: list[Shortfall]
    # This is false if a move left its server in ERROR, after which no more were started.
    is_safe: bool


def check(cloud: CloudApi, plan: Plan, retry: Retrier, is_fenced: bool = False) -> None:
    """Raises InvalidRequest if the plan is another cloud's, or would evacuate a live host."""
    moves, services = plan.moves, retry(cloud.services)
    hosts = {*plan.hosts_to_empty, *(m.source for m in moves), *(m.target for m in moves)}
    if unknown := hosts - services.keys():
        raise InvalidRequest(
            f"Nova lists no host named {', '.join(sorted(unknown))}. {_WRONG_CLOUD} "
            "A cell that is down has this effect too."
        )
    if planned := set(plan.node_uuids):
        found = (retry(cloud.occupancy, host).node_uuids for host in plan.hosts_to_empty)
        if planned.difference(*found):
            raise InvalidRequest(
                f"Nova's hosts have the names in the plan, but are different hosts. {_WRONG_CLOUD}"
            )
    if moves and not any(retry(cloud.server, move.instance) for move in moves):
        raise InvalidRequest(
            f"Nova knows none of the plan's servers. {_WRONG_CLOUD} "
            "If they have all been deleted, plan again."
        )
    for host in sorted({move.source for move in moves if move.kind == "evacuate"}):
        if objection := why_not_fenced(services[host], is_fenced):
            raise InvalidRequest(f"Nothing was done. {objection}.")


class Executor:
    """Moves servers for the command that has the turn, and reports progress through `say`.

    No move is forced, so the scheduler refuses one that depended on a move that failed.
    """

    def __init__(
        self,
        cloud: CloudApi,
        turn: Turn,
        limits: Limits,
        retry: Retrier,
        say: Callable[[str], None],
        is_fenced: bool = False,
    ) -> None:
        self._cloud = cloud
        self._retry = retry
        self._say = say
        self._is_fenced = is_fenced
        self._patience = min(BUSY_SECONDS, limits.seconds_for_a_move)
        self._progress = Progress(say, retry.now)
        self._waves = WaveRunner(cloud, turn, limits, retry, self._progress)

    def carry_out(self, plan: Plan) -> Outcome:
        """Makes the moves of a saved plan, and no others."""
        transfers = self._transfers_of(plan)
        self._progress.expect(plan.moves)
        try:
            self._disable(plan.drain, _DRAINED)
            waves = itertools.groupby(transfers, lambda each: each.move.wave)
            is_safe = all(self._run(list(wave)) for _, wave in waves) and self._run([])
        finally:
            self._say(_summary(transfers))
        done = [each.move for each in transfers if each.state is State.DONE]
        shortfalls = goal_check.shortfalls(self._cloud, plan, done, self._retry)
        if not shortfalls and len(done) < len(transfers):
            shortfalls = [Shortfall("Not all of the plan's moves are done.")]
        return Outcome(done, shortfalls, is_safe)

    def pursue(self, planner: Planner, drain: Sequence[str], why: str = _DRAINED) -> Outcome:
        """Plans and moves until the goal is true, or nothing more can be done.

        The hosts to `drain` are disabled first, with `why` as the reason.
        """
        self._disable(drain, why)
        self._progress.start_afresh()
        attempts, surprises = Attempts(), set[str]()
        while True:
            plan, is_safe = self._move_until_stuck(planner, attempts)
            shortfalls = self._shortfalls(planner, plan, attempts)
            # Nova may show a server that the last plan knew nothing of, which deserves another.
            latest = {each.unplanned for each in shortfalls if each.unplanned}
            if latest <= surprises or not is_safe:
                return Outcome(attempts.done, shortfalls, is_safe)
            surprises |= latest

    def _move_until_stuck(self, planner: Planner, attempts: Attempts) -> tuple[Plan, bool]:
        """Returns the last plan, and whether it would be safe to go on."""
        idle_since, announced = self._retry.now(), set[str]()
        while True:
            plan = self._retry(planner, attempts.setbacks, len(attempts.done))
            self._progress.expect(plan.moves)
            idle_seconds = self._retry.now() - idle_since
            busy = {each.instance: each for each in plan.stuck if each.is_temporary}
            if plan.moves or self._waves.inherited:
                wave = self._first_wave_of(plan)
                is_safe = self._run(wave)
                attempts.note(wave)
                if not is_safe:
                    return self._retry(planner, attempts.setbacks, len(attempts.done)), False
                idle_since = self._retry.now()
            elif busy and idle_seconds < self._patience:
                for uuid in busy.keys() - announced:
                    self._say(f"Waiting for {busy[uuid].name or uuid}: {busy[uuid].reason}")
                announced.update(busy)
                self._retry.pause(min(idle_seconds / 4, _LONGEST_PAUSE_SECONDS))
            elif not attempts.forgive_targets():
                return plan, True

    def _shortfalls(self, planner: Planner, plan: Plan, attempts: Attempts) -> list[Shortfall]:
        """Asks Nova whether the goal is true, given the plan that found nothing more to do."""
        if attempts.given_up and not plan.hosts_to_empty:
            # A goal such as an even load passes over a server that may not move, and says nothing.
            plan = self._retry(planner, Setbacks(), len(attempts.done))
        found = goal_check.shortfalls(self._cloud, plan, attempts.done, self._retry)
        if plan.hosts_to_empty:
            return found + [Shortfall(x.reason, x.host) for x in plan.stuck if not x.instance]
        for move in plan.moves:
            why = attempts.given_up.get(move.instance, "its move is not done")
            found.append(Shortfall(f"{move.name or move.instance} is on {move.source}: {why}"))
        return found

    def _disable(self, hosts: Sequence[str], why: str) -> None:
        def disable(host: str) -> None:
            if (service := self._cloud.service(host)).status != "disabled":
                self._cloud.disable(service, why)
                self._say(f"Disabled {host}.")

        for host in hosts:
            self._retry(disable, host)

    def _run(self, wave: list[Transfer]) -> bool:
        if not (is_safe := self._waves.run(wave)):
            self._say("A move left its server in ERROR, so no more were started.")
        return is_safe

    def _first_wave_of(self, plan: Plan) -> list[Transfer]:
        circumstances = Circumstances(plan.hosts_to_empty, self._is_fenced, is_replanned=True)
        first = min((move.wave for move in plan.moves), default=0)
        return [transfer_for(self._cloud, x, circumstances) for x in plan.moves if x.wave == first]

    def _transfers_of(self, plan: Plan) -> list[Transfer]:
        in_order, transfers = sorted(plan.moves, key=lambda move: move.wave), []
        emptied = plan.hosts_to_empty
        targets: dict[str, list[str]] = defaultdict(list)
        for move in in_order:
            targets[move.instance].append(move.target)
        for move in in_order:
            later = targets[move.instance] = targets[move.instance][1:]
            circumstances = Circumstances(emptied, self._is_fenced, later_targets=later)
            transfers.append(transfer_for(self._cloud, move, circumstances))
        return transfers


def _summary(transfers: list[Transfer]) -> str:
    done, failed, moving = (
        sum(each.state is state for each in transfers)
        for state in (State.DONE, State.FAILED, State.MOVING)
    )
    if done == len(transfers):
        return f"{done} of {done} moves are done."
    advice = "Each failure says what to do" if failed else "Run this again to go on"
    return (
        f"{done} of {len(transfers)} moves are done, {failed} failed and {moving} under way. "
        f"{advice}."
    )
