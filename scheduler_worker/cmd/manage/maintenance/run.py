"""The command `scheduler-manage maintenance run`."""

import argparse
import functools
import math
import sys
import time
from collections import Counter, defaultdict

from scheduler_worker.cmd.manage import plan_flags
from scheduler_worker.cmd.manage.base import Arguments, moment, whole_number
from scheduler_worker.cmd.manage.maintenance import hooks
from scheduler_worker.cmd.manage.maintenance.listing import OUT_OF_SERVICE, OfOneRun, tally
from scheduler_worker.cmd.manage.maintenance.rounds import RunRecord, Steps
from scheduler_worker.cmd.manage.moving import MovesServers
from scheduler_worker.cmd.manage.plan_text import describe_roll, stuck_sentence
from scheduler_worker.cmd.manage.snapshots import PlanningCommand, fresh_snapshot, mover_for
from scheduler_worker.cmd.manage.turn import Turn, taking_turn
from scheduler_worker.cmd.manage.workers import DECISION_SECONDS, Workers, connect
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.text import duration
from scheduler_worker.model.value import Name
from scheduler_worker.planning.moves import goals, rolling
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.plan import Plan
from scheduler_worker.planning.moves.restrictions import Restrictions, Setbacks

_GATE_POLL_SECONDS = 10


class Run(MovesServers, PlanningCommand, OfOneRun):
    """Empty each host in turn, run a command for it, and put it back in service.

    The same command goes on with a run that has been stopped, from any machine. It exits 0 only if
    every host is done. It needs an administrator's credentials.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "--exec",
            metavar="COMMAND",
            dest="hook",
            required=True,
            type=hooks.command_line,
            help="What to run for each empty host, which is added as its last argument.",
        )
        plan_flags.add_rounds(parser)
        plan_flags.add_restrictions(parser, with_max_moves=False)
        parser.add_argument(
            "--gate",
            metavar="COMMAND",
            type=hooks.command_line,
            help="No round starts unless this exits 0.",
        )
        parser.add_argument(
            "--gate-timeout",
            metavar="SECONDS",
            type=whole_number,
            default=0,
            help="How long to go on trying a gate that fails, before stopping (0).",
        )
        parser.add_argument(
            "--until",
            metavar="TIME",
            type=functools.partial(moment, direction=1),
            default=math.inf,
            help="No round starts after this: as 2030-01-31T06:00, in UTC unless it has a zone, "
            "or from now, as 6h.",
        )
        parser.add_argument(
            "--up-timeout",
            metavar="SECONDS",
            type=whole_number,
            default=1800,
            help="How long a host may take to be up after its command, before it fails (1800).",
        )

    def take_action(self, parsed_args: Arguments) -> None:
        args, name = parsed_args, parse(parsed_args.name, Name, "name")
        where = sorted({"=".join(each) for each in args.where})
        self.app.credentials.require()
        with connect(self.app, DECISION_SECONDS, conf=self.conf) as workers:
            snapshot = fresh_snapshot(workers)
            restrictions = plan_flags.restrictions_of(args, snapshot, self.app.credentials)
            hosts = None
            if not _exists(workers, name, where):
                hosts = self._hosts_of_new_run(mover_for(self.conf, snapshot, restrictions), args)
            with taking_turn(workers, f"maintenance run {name}", self.say, name) as turn:
                # Another command may have made the run while this one was waiting.
                if hosts and not _exists(workers, name, where):
                    workers.create_maintenance(turn.holder, name, hosts, where)
                # The run has its hosts now, whatever becomes of their metadata.
                rounds = _Rounds(self, args, workers, turn, restrictions._replace(where=()))
                states = rounds.carry_out()
        self.exit_status = int(any(state != "done" for state in states))

    def _hosts_of_new_run(self, mover: Mover, args: Arguments) -> list[str]:
        """Checks the hosts and the flags. At a terminal, it shows what is ahead and asks."""
        hosts = sorted({node.host for node in mover.nodes_in_scope})
        if not hosts:
            raise InvalidRequest("The scheduler knows no hosts.")
        self.check(Plan([], drain=hosts), args)
        roll = rolling.Roll(mover, hosts, args.by, args.at_once, waits_for_busy=True)
        if sys.stdin.isatty() and not args.yes:
            self.say(*describe_roll(roll.plan(), args.cross_zones, with_moves=False))
            self.ask()
        return hosts


def _exists(workers: Workers, name: str, where: list[str]) -> bool:
    """Tells whether there is such a run. Raises InvalidRequest if it is about other hosts."""
    for run in workers.list_maintenance():
        if run["name"] == name:
            if run["where"] != where:
                flags = " ".join(f"--where {each}" for each in run["where"]) or "no --where"
                raise InvalidRequest(
                    f"The run {name!r} was started with {flags}. Give the same, or another name."
                )
            return True
    return False


class _Rounds:
    """One command's work on a run. Each round is chosen from the cloud as it is by then."""

    def __init__(
        self,
        command: Run,
        args: Arguments,
        workers: Workers,
        turn: Turn,
        restrictions: Restrictions,
    ) -> None:
        self._command, self._args, self._workers = command, args, workers
        self._say, self._retry = command.say, command.retry
        self._restrictions = restrictions
        self._executor = command.executor(command.conf, turn, args)
        self._record = RunRecord(workers, args.name, turn.holder, self._retry)
        self._steps = Steps(command.cloud, self._record, self._retry, self._say)
        self._tries: Counter[str] = Counter()
        self._began_at = self._retry.now()
        self._done_before = len(self._record.in_state("done"))

    def carry_out(self) -> list[str]:
        """Does as many rounds as it can, and returns the state of each host."""
        record = self._record
        if self._done_before == len(record.hosts):
            self._say("This run is over. To go through the hosts again, use another name.")
        try:
            why_stopped = self._go_on()
        finally:
            states = [each["state"] for each in record.hosts.values()]
            self._say(tally(states))
        if why_stopped:
            self._say(f"{why_stopped} To go on, run the same command again.")
        elif record.in_state("skipped"):
            self._say("Once you have dealt with the reasons, the same command tries those again.")
        return states

    def _go_on(self) -> str:
        """Returns why it has stopped before the end, or ""."""
        record = self._record
        record.note_all("waiting", record.in_state("skipped"))
        # What an earlier command left half done comes first.
        if awaited := [host for host, each in record.hosts.items() if each["has_run"]]:
            self._steps.return_to_service(awaited, self._args.up_timeout)
            if set(awaited).intersection(record.in_state("failed")):
                return "A host has failed."
        while record.in_state("waiting", *OUT_OF_SERVICE):
            if why := self._wait_for_gate():
                return why
            if not (hosts := record.in_state(*OUT_OF_SERVICE) or self._choose_round()):
                break
            if why := self._is_too_late() or self._do_round(hosts):
                return why
        return ""

    def _wait_for_gate(self) -> str:
        """Returns why no round may start, or ""."""
        gate, deadline = self._args.gate, self._retry.now() + self._args.gate_timeout
        while gate and not self._is_too_late() and (status := hooks.start(gate).wait()):
            verdict = f"The gate {hooks.how_it_ended(status)}"
            if (seconds_left := deadline - self._retry.now()) <= 0:
                return f"{verdict}, so no round was started."
            self._say(f"{verdict}. Trying it again for up to {duration(seconds_left)}.")
            self._retry.pause(min(_GATE_POLL_SECONDS, seconds_left))
        return self._is_too_late()

    def _is_too_late(self) -> str:
        is_late = time.time() >= self._args.until
        return "It is past --until, so no round was started." if is_late else ""

    def _choose_round(self) -> list[str]:
        """Returns the hosts of the next round. If there can be none, it skips all that wait."""
        mover, record = self._retry(self._mover, Setbacks()), self._record
        roll = rolling.Roll(
            mover,
            record.in_state("waiting"),
            self._args.by,
            self._args.at_once,
            left_out=record.in_state("skipped"),
            waits_for_busy=True,
        )
        if chosen := roll.next_round():
            nodes = (node for host in chosen.hosts for node in mover.fleet.nodes_of(host))
            plan = Plan([], drain=chosen.hosts, node_uuids=goals.node_uuids_of(nodes))
            self._command.check(plan, self._args)
            return chosen.hosts
        reasons = defaultdict(list)
        for each in roll.stuck():
            reasons[str(each.host)].append(f"{stuck_sentence(each).removesuffix('.')}.")
        self._steps.skip({host: " ".join(sentences) for host, sentences in reasons.items()})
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
        return "A host has failed." if record.in_state("failed") else ""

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
        return mover_for(self._command.conf, fresh_snapshot(self._workers), restrictions)

    def _outlook(self) -> str:
        record = self._record
        done, ahead = len(record.in_state("done")), len(record.in_state("waiting", *OUT_OF_SERVICE))
        text = f"{done} of {len(record.hosts)} hosts are done"
        if done > self._done_before:
            seconds = (self._retry.now() - self._began_at) / (done - self._done_before) * ahead
            text += f", with about {duration(seconds)} to go"
        return f"{text}."
