"""The command `scheduler-manage plan roll`. Its plan has rounds, so it is no `PlanCommand`."""

import argparse
from collections.abc import Iterator

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.cmd.manage import plan_flags
from scheduler_worker.cmd.manage.base import Arguments, Narrated, Row
from scheduler_worker.cmd.manage.plan_text import describe_roll
from scheduler_worker.cmd.manage.snapshots import SnapshotCommand, mover_for
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.planning.moves import rolling


class Roll(SnapshotCommand, Narrated):
    """Plan rounds in which each host is empty once. `maintenance run` carries that out."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        plan_flags.add_rounds(parser)
        plan_flags.add_restrictions(parser)
        # Every other goal takes these, so they get an answer that helps.
        parser.add_argument("--apply", "--yes", action="store_true", help=argparse.SUPPRESS)

    def fields(self, args: Arguments) -> Row:
        return dict(plain(self._plan(args)))

    def lines(self, args: Arguments) -> Iterator[str]:
        return describe_roll(self._plan(args), args.cross_zones)

    def _plan(self, args: Arguments) -> rolling.RollPlan:
        if args.apply:
            raise InvalidRequest("To carry out a roll, use `maintenance run NAME --exec COMMAND`.")
        snapshot = self.snapshot(args)
        restrictions = plan_flags.restrictions_of(args, snapshot, self.app.credentials)
        mover = mover_for(self.conf, snapshot, restrictions)
        hosts = {node.host for node in mover.nodes_in_scope}
        plan = rolling.Roll(mover, hosts, args.by, args.at_once).plan()
        self.exit_status = int(bool(plan.stuck))
        return plan
