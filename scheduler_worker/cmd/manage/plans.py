"""What the `scheduler-manage plan` commands share: they print a plan or, with --apply, pursue it.

Each goal has a file in `plan_goals/`, whose `__init__.py` shows how to add one.
"""

import abc
import argparse
import functools
import logging
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.cmd.manage import fleet_flags, plan_flags
from scheduler_worker.cmd.manage.base import Arguments, Narrated, Row
from scheduler_worker.cmd.manage.moving import MovesServers
from scheduler_worker.cmd.manage.plan_text import describe_plan
from scheduler_worker.cmd.manage.simulate import load_chart_module
from scheduler_worker.cmd.manage.snapshots import SnapshotCommand, fresh_snapshot, mover_for
from scheduler_worker.cmd.manage.turn import Turn, taking_turn
from scheduler_worker.cmd.manage.workers import DECISION_SECONDS, Workers, connect
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.text import counted
from scheduler_worker.planning.moves import balancing, facts
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.plan import Plan, Stuck
from scheduler_worker.planning.moves.restrictions import Restrictions, Setbacks
from scheduler_worker.plugin import Column
from scheduler_worker.state.snapshot import Snapshot

LOG = logging.getLogger(__name__)

# Few plans have these fields, so the output leaves them out when they are empty.
_OMITTED_IF_EMPTY = ("drain_nodes", "evacuate", "node_uuids")


class PlanCommand(MovesServers, SnapshotCommand, Narrated):
    """A command that prints the moves that reach a goal. It exits with 1 if the plan is stuck."""

    # A goal that a timer pursues must not keep an operator's command from moving servers.
    gives_way = False
    # This says what `charted` returns.
    chart_meaning = "RAM or CPUs in use, whichever is fuller"
    # These are the `_routes` that --apply has shown, until it has said that they have changed.
    _shown: set[tuple[str, str]] | None = None

    @abc.abstractmethod
    def plan(self, mover: Mover, args: Arguments) -> Plan:
        """Makes the goal's moves with the mover, which works on a copy of the fleet.

        With --apply, this is called again after each wave, for the fleet as it then is.
        """

    def restrictions(self, args: Arguments, snapshot: Snapshot) -> Restrictions:
        """Reads the flags that need the fleet, such as projects' names. It is called only once."""
        return plan_flags.restrictions_of(args, snapshot, self.app.credentials)

    def charted(self, mover: Mover) -> tuple[Column, str]:
        """Returns each node's figure for --chart, and a caption."""
        loads = balancing.loads(mover.fleet)
        return loads, f"{np.count_nonzero(loads):,} hosts in use"

    def check_may_move(self, workers: Workers, args: Arguments) -> None:
        """With --apply, raises InvalidRequest if this is no time for the goal's moves."""

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        plan_flags.add_restrictions(parser)
        parser.add_argument("--chart", metavar="FILE", help="Draw the hosts before and after.")
        parser.add_argument(
            "--apply",
            action="store_true",
            help="Carry it out through Nova's API, planning again after each wave of moves.",
        )
        return parser

    def fields(self, args: Arguments) -> Row:
        if args.apply:
            self.prose_goes_to_stderr = True
        fields = dict(plain(self._apply(args) if args.apply else self._dry_run(args)))
        return {
            name: each for name, each in fields.items() if each or name not in _OMITTED_IF_EMPTY
        }

    def lines(self, args: Arguments) -> Iterator[str]:
        if not args.apply:
            yield from describe_plan(self._dry_run(args), args.cross_zones)
            return
        result = self._apply(args)
        if not (self.exit_status or result.hosts_to_empty):
            yield "The goal is reached."

    def _dry_run(self, args: Arguments) -> Plan:
        snapshot = self.snapshot(args)
        plan = self._first_plan(snapshot, self.restrictions(args, snapshot), args)
        self.exit_status = int(bool(plan.stuck))
        return plan

    def _first_plan(self, snapshot: Snapshot, restrictions: Restrictions, args: Arguments) -> Plan:
        """Runs `plan`, and draws the chart if one is wanted."""
        chart = load_chart_module(args.chart) if args.chart else None
        mover = mover_for(self.conf, snapshot, restrictions)
        before = self.charted(mover)
        loads_before = mover.fleet.loads.expected.copy()
        plan = self.plan(mover, args)
        for sentence in facts.made_hot(mover, loads_before):
            LOG.warning("%s", sentence)
        if chart:
            hosts = [node.nodename for node in mover.fleet.nodes]
            chart.draw_loads(hosts, before, self.charted(mover), self.chart_meaning, args.chart)
        return plan

    def _apply(self, args: Arguments) -> Plan:
        """Returns the moves that were made, with whatever keeps the goal from being true."""
        if fleet_flags.is_supposed(args):
            raise InvalidRequest(
                f"--apply goes by the real cloud, so it takes no {fleet_flags.NAMES}."
            )
        self.app.credentials.require()
        with connect(self.app, DECISION_SECONDS, conf=self.conf) as workers:
            snapshot = fresh_snapshot(workers)
            restrictions = self.restrictions(args, snapshot)
            first = self._first_plan(snapshot, restrictions, args)
            if self.gives_way and not first.moves:
                # This is how most runs of a timer end, and they should not take the turn.
                self.check(first, args)
                self.say(*describe_plan(first))
                self.exit_status = int(bool(first.stuck))
                return first
            self.check_may_move(workers, args)
            self.show_and_ask(first, args)
            command = str(self.cmd_name)
            with taking_turn(workers, command, self.say, gives_way=self.gives_way) as turn:
                self._shown = _routes(first)
                planner = functools.partial(self._plan_again, workers, turn, restrictions, args)
                outcome = self.executor(self.conf, turn, args).pursue(planner, first.drain)
        self.say(f"Made {counted(len(outcome.moves), 'move')}.")
        self.report(first, outcome)
        left = [Stuck("", each.sentence, host=each.host) for each in outcome.shortfalls]
        return replace(first, moves=outcome.moves, stuck=left)

    def _plan_again(
        self,
        workers: Workers,
        turn: Turn,
        restrictions: Restrictions,
        args: Arguments,
        setbacks: Setbacks,
        moves_made: int,
    ) -> Plan:
        left = max(restrictions.max_moves - moves_made, 0)
        now = restrictions._replace(setbacks=setbacks, max_moves=left)
        plan = self.plan(mover_for(self.conf, fresh_snapshot(workers), now), args)
        if plan.moves and self.gives_way and turn.is_wanted():
            return Plan([], [Stuck("", "It has given way to another command that moves servers.")])
        if self._shown is not None and not _routes(plan) <= self._shown:
            self.say("The cloud has changed, so some moves will differ from the plan above.")
            self._shown = None
        return plan


def _routes(plan: Plan) -> set[tuple[str, str]]:
    return {(move.instance, move.target) for move in plan.moves}
