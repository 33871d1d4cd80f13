"""Goes through a run round after round, and decides when to stop."""

import itertools
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Iterator

from oslo_config import cfg

from scheduler_worker.cmd.manage.base import Arguments
from scheduler_worker.cmd.manage.maintenance import hooks
from scheduler_worker.cmd.manage.maintenance.listing import OUT_OF_SERVICE, tally
from scheduler_worker.cmd.manage.maintenance.steps import RunRecord, Steps
from scheduler_worker.cmd.manage.moving import MovesServers
from scheduler_worker.cmd.manage.plan_text import in_one_line
from scheduler_worker.cmd.manage.snapshots import fresh_snapshot, mover_for
from scheduler_worker.cmd.manage.turn import Turn
from scheduler_worker.cmd.manage.workers import Workers
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.text import duration, how_it_ended
from scheduler_worker.planning.moves import goals, rolling
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.plan import Plan
from scheduler_worker.planning.moves.restrictions import Restrictions, Setbacks

_GATE_POLL_SECONDS = 10


def check_skipped(skipped: Iterable[str], hosts: Iterable[str]) -> None:
    if strangers := set(skipped).difference(hosts):
        raise InvalidRequest(f"--skip: {min(strangers)!r} is not a host of this run.")


class Rounds:
    """One command's work on a run. Each round is chosen from the cloud as it is by then."""

    def __init__(
        self,
        command: MovesServers,
        conf: cfg.ConfigOpts,
        args: Arguments,
        workers: Workers,
        turn: Turn,
        restrictions: Restrictions,
    ) -> None:
        self._command, self._conf, self._args, self._workers = command, conf, args, workers
        self._say, self._retry = command.say, command.retry
        self._restrictions = restrictions
        self._executor = command.executor(conf, turn, args)
        self._record = RunRecord(workers, args.name, turn.holder, self._retry)
        self._steps = Steps(command.cloud, self._record, self._retry, self._say)
        self._tries: Counter[str] = Counter()
        self._began_at = self._retry.now()
        self._done_before = len(self._record.in_state("done"))

    def carry_out(self) -> list[str]:
        """Does as many rounds as it can, and returns the state of each host."""
        record = self._record
        check_skipped(self._args.skip, record.hosts)
        if self._done_before == len(record.hosts):
            self._say("This run is over. To go through the hosts again, use another name.")
        why_stopped = "The run has been interrupted."
        try:
            why_stopped = self._go_on()
        finally:
            states = [each["state"] for each in record.hosts.values()]
            self._say(tally(states), *self._what_next(why_stopped))
        return states

    def _what_next(self, why_stopped: str) -> Iterator[str]:
        if disabled := self._record.in_state(*OUT_OF_SERVICE):
            yield f"These hosts stay disabled: {', '.join(disabled)}"
        if why_stopped:
            yield f"{why_stopped} To go on, run the same command again."
        elif self._record.in_state("skipped"):
            yield "To try the skipped hosts again, deal with the reasons and run the same command."
        if failed := self._ours("failed"):
            flags = shlex.join(word for host in failed for word in ("--skip", host))
            yield f"To go on without what has failed, add {flags}"

    def _ours(self, *states: str) -> list[str]:
        """Returns the hosts in these states, other than those of --skip."""
        return [host for host in self._record.in_state(*states) if host not in self._args.skip]

    def _go_on(self) -> str:
        """Returns why it has stopped before the end, or ""."""
        record = self._record
        record.note_all("waiting", self._ours("skipped"))
        passed_over = set(record.in_state("waiting")).intersection(self._args.skip)
        self._steps.skip(dict.fromkeys(sorted(passed_over), "It was given to --skip."))
        # What an earlier command left half done comes first.
        if awaited := [x for x in self._ours(*OUT_OF_SERVICE) if record.hosts[x]["has_run"]]:
            self._steps.return_to_service(awaited, self._args.up_timeout)
            if set(awaited).intersection(record.in_state("failed")):
                return "A host has failed."
        while self._ours("waiting", *OUT_OF_SERVICE):
            if why := self._wait_for_gate():
                return why
            if not (hosts := self._unfinished_round() or self._choose_round()):
                break
            if why := self._is_too_late() or self._do_round(hosts):
                return why
        return ""

    def _wait_for_gate(self) -> str:
        """Returns why no round may start, or ""."""
        gate, deadline = self._args.gate, self._retry.now() + self._args.gate_timeout
        while gate and not self._is_too_late() and (status := hooks.run(gate)):
            verdict = f"The gate {how_it_ended(status)}"
            if (seconds_left := deadline - self._retry.now()) <= 0:
                return f"{verdict}, so no round was started."
            self._say(f"{verdict}. Trying it again for up to {duration(seconds_left)}.")
            self._retry.pause(min(_GATE_POLL_SECONDS, seconds_left))
        return self._is_too_late()

    def _is_too_late(self) -> str:
        is_late = time.time() >= self._args.until
        return "It is past --until, so no round was started." if is_late else ""

    def _unfinished_round(self) -> list[str]:
        """Returns the next of the hosts that earlier commands have left out of service.

        After a --skip they may be of several rounds, which must not be rebooted together.
        """
        if not (hosts := self._ours(*OUT_OF_SERVICE)):
            return []
        mover = self._retry(self._mover, Setbacks())
        return rolling.one_round_of(mover, hosts, self._args.by, self._args.at_once)

    def _choose_round(self) -> list[str]:
        """Returns the hosts of the next round. If there can be none, it skips all that wait."""
        mover, record = self._retry(self._mover, Setbacks()), self._record
        roll = rolling.Roll(
            mover,
            record.in_state("waiting"),
            self._args.by,
            self._args.at_once,
            left_out=record.in_state("skipped", *OUT_OF_SERVICE),
            waits_for_busy=True,
        )
        if chosen := roll.next_round():
            nodes = (node for host in chosen.hosts for node in mover.fleet.nodes_of(host))
            plan = Plan([], drain=chosen.hosts, node_uuids=goals.node_uuids_of(nodes))
            self._command.check(plan, self._args)
            return chosen.hosts
        by_host = itertools.groupby(roll.stuck(), lambda each: str(each.host))
        self._steps.skip({host: in_one_line(stuck) for host, stuck in by_host})
        return []

    def _do_round(self, hosts: list[str]) -> str:
        """Returns why the run must stop, or ""."""
        record, steps = self._record, self._steps
        self._say(f"Next round: {', '.join(hosts)}. {self._outlook()}")
        unfinished = record.in_state("waiting", "skipped", *OUT_OF_SERVICE)

        def planner(setbacks: Setbacks, moves_made: int) -> Plan:
            return rolling.drain_in_roll(self._mover(setbacks), hosts, unfinished)

        if (not_empty := steps.empty(hosts, self._executor, planner)) is None:
            return "Find out why the server is in ERROR. The hosts of this round stay disabled."
        for host, reason in not_empty.items():
            self._put_back(host, reason, is_alone=len(hosts) == 1)
        emptied = [host for host in hosts if host not in not_empty]
        steps.return_to_service(steps.run_command(emptied, self._args.hook), self._args.up_timeout)
        return "A host has failed." if set(hosts).intersection(record.in_state("failed")) else ""

    def _put_back(self, host: str, reason: str, is_alone: bool) -> None:
        """Deals with a host that could not be emptied."""
        if self._record.hosts[host]["state"] != "emptying":
            # Its command has been run before and did not succeed, so it is not fit for service.
            self._steps.fail({host: reason})
            return
        self._steps.enable(host)
        self._tries[host] += 1
        # The other hosts of its round may have taken the room, so it gets one more chance.
        if is_alone or self._tries[host] > 1:
            self._steps.skip({host: reason})
        else:
            self._record.note("waiting", {host: reason})
            self._say(f"{host} is left for a later round. {reason}")

    def _mover(self, setbacks: Setbacks) -> Mover:
        restrictions = self._restrictions._replace(setbacks=setbacks)
        return mover_for(self._conf, fresh_snapshot(self._workers), restrictions)

    def _outlook(self) -> str:
        record = self._record
        done, ahead = len(record.in_state("done")), len(self._ours("waiting", *OUT_OF_SERVICE))
        text = f"{done} of {len(record.hosts)} hosts are done"
        if done > self._done_before:
            seconds = (self._retry.now() - self._began_at) / (done - self._done_before) * ahead
            text += f", with about {duration(seconds)} to go"
        return f"{text}."
