"""What the `scheduler-manage plan` commands share: their flags, and how a plan is shown.

Each goal has a file in `plan_goals/`, whose `__init__.py` shows how to add one. `applying.py`
carries a plan out.
"""

import abc
import argparse
import math
from collections.abc import Iterator

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.cmd.manage.base import Arguments, Narrated, Row, whole_number
from scheduler_worker.cmd.manage.narration import columns
from scheduler_worker.cmd.manage.simulate import load_chart_module
from scheduler_worker.cmd.manage.snapshots import SnapshotCommand, mover_for
from scheduler_worker.planning.moves import balancing
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.plan import Plan, PlannedMove

# Few plans have these fields, so the output leaves them out when they are empty.
_OMITTED_IF_EMPTY = ("drain_nodes", "node_uuids")


def describe_plan(plan: Plan, may_cross_zones: bool = False) -> Iterator[str]:
    """Yields the lines that show a plan to the operator."""
    if plan.moves:
        table = [(m.wave, m.instance, m.source, _target(m), m.reason) for m in plan.moves]
        yield from columns([("wave", "instance", "from", "to", "reason"), *table], "><<<<")
    counts = (len(plan.moves), "move"), (len({move.wave for move in plan.moves}), "wave")
    moves, waves = (f"{count} {noun}{'s' * (count != 1)}" for count, noun in counts)
    yield f"{moves} in {waves}." if plan.moves else "No moves."
    crossings = sum(move.new_zone is not None for move in plan.moves)
    if crossings or (may_cross_zones and plan.moves):
        yield f"{crossings} of {moves} {'changes' if crossings == 1 else 'change'} zone."
    if plan.stuck:
        yield "Stuck:"
        if rows := [(each.instance, each.reason) for each in plan.stuck if each.instance]:
            yield from columns(rows, "<<")
        yield from (f"  {each.reason}" for each in plan.stuck if not each.instance)


def _target(move: PlannedMove) -> str:
    return move.target if move.new_zone is None else f"{move.target} (zone {move.new_zone})"


class PlanCommand(SnapshotCommand, Narrated):
    """A command that prints the moves that reach a goal. It exits with 1 if the plan is stuck."""

    @abc.abstractmethod
    def plan(self, mover: Mover, args: Arguments) -> Plan:
        """Makes the goal's moves with the mover, which works on a copy of the fleet."""

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--max-moves",
            metavar="N",
            type=whole_number,
            default=math.inf,
            help="The most moves that the plan may have.",
        )
        parser.add_argument(
            "--cross-zones",
            action="store_true",
            help="Let an instance that asked for no availability zone leave the one that it is in.",
        )
        parser.add_argument("--chart", metavar="FILE", help="Draw the load before and after.")
        return parser

    def fields(self, args: Arguments) -> Row:
        fields = dict(plain(self._make_plan(args)))
        return {
            name: each for name, each in fields.items() if each or name not in _OMITTED_IF_EMPTY
        }

    def _make_plan(self, args: Arguments) -> Plan:
        """Runs `plan`, draws the chart if one is wanted, and sets the exit status."""
        chart = load_chart_module(args.chart) if args.chart else None
        mover = mover_for(self.conf, self.snapshot(args), args.max_moves, args.cross_zones)
        before = balancing.loads(mover.fleet)
        plan = self.plan(mover, args)
        if chart:
            hosts = [node.nodename for node in mover.fleet.nodes]
            chart.draw_loads(hosts, before, balancing.loads(mover.fleet), args.chart)
        self.exit_status = int(bool(plan.stuck))
        return plan

    def lines(self, args: Arguments) -> Iterator[str]:
        return describe_plan(self._make_plan(args), args.cross_zones)
