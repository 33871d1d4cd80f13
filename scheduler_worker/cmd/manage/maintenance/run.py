"""The command `scheduler-manage maintenance run`."""

import argparse
import functools
import math
import sys
import time

from scheduler_worker.cmd.manage import plan_flags
from scheduler_worker.cmd.manage.base import Arguments, moment, whole_number
from scheduler_worker.cmd.manage.maintenance import hooks
from scheduler_worker.cmd.manage.maintenance.listing import OfOneRun
from scheduler_worker.cmd.manage.maintenance.rounds import Rounds, check_skipped
from scheduler_worker.cmd.manage.moving import MovesServers
from scheduler_worker.cmd.manage.plan_text import describe_roll
from scheduler_worker.cmd.manage.snapshots import PlanningCommand, fresh_snapshot, mover_for
from scheduler_worker.cmd.manage.turn import taking_turn
from scheduler_worker.cmd.manage.workers import DECISION_SECONDS, Workers, connect
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.value import Name
from scheduler_worker.planning.moves import rolling
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.plan import Plan


class Run(MovesServers, PlanningCommand, OfOneRun):
    """Empty each host in turn, run a command for it, and put it back in service.

    A new run asks first at a terminal, and otherwise starts at once; `plan roll` shows what it
    would do. The same command goes on with a run that has been stopped, from any machine. It exits
    0 only if every host is done. It needs an administrator's credentials.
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
            "--skip",
            metavar="HOST",
            action="append",
            default=[],
            help="Leave this host as it is for now, even if it has failed. May be repeated.",
        )
        parser.add_argument(
            "--gate",
            metavar="COMMAND",
            type=hooks.command_line,
            help="A command to run before each round. The round starts only if it exits 0.",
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
                restrictions = restrictions._replace(where=())
                states = Rounds(self, self.conf, args, workers, turn, restrictions).carry_out()
        self.exit_status = int(any(state != "done" for state in states))

    def _hosts_of_new_run(self, mover: Mover, args: Arguments) -> list[str]:
        """Checks the hosts and the flags. At a terminal, it shows what is ahead and asks."""
        hosts = sorted({node.host for node in mover.nodes_in_scope})
        if not hosts:
            raise InvalidRequest("The scheduler knows no hosts.")
        if args.until <= time.time():
            raise InvalidRequest("--until is in the past.")
        check_skipped(args.skip, hosts)
        self.check(Plan([], drain=hosts), args)
        roll = rolling.Roll(
            mover,
            set(hosts).difference(args.skip),
            args.by,
            args.at_once,
            left_out=args.skip,
            waits_for_busy=True,
        )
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
