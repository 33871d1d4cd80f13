"""The command `scheduler-manage plan evacuate`."""

import argparse

from scheduler_worker.cmd.manage import plan_flags
from scheduler_worker.cmd.manage.base import Arguments
from scheduler_worker.cmd.manage.moving import add_fenced
from scheduler_worker.cmd.manage.plans import PlanCommand
from scheduler_worker.planning.moves import evacuating
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.plan import Plan
from scheduler_worker.planning.moves.restrictions import Restrictions
from scheduler_worker.state.snapshot import Snapshot


class Evacuate(PlanCommand):
    """Plan to build the instances of hosts that are down again on other hosts."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        plan_flags.add_hosts(parser)
        add_fenced(parser)
        parser.add_argument(
            "--first",
            metavar="PROJECT",
            action="append",
            default=[],
            help="This project's instances get room first. If repeated, in that order.",
        )

    def restrictions(self, args: Arguments, snapshot: Snapshot) -> Restrictions:
        args.first = plan_flags.project_ids(args.first, snapshot, self.app.credentials)
        return super().restrictions(args, snapshot)

    def plan(self, mover: Mover, args: Arguments) -> Plan:
        nodes = plan_flags.nodes_named(mover, args, "evacuate")
        return evacuating.evacuate(mover, nodes, args.first, args.fenced)
