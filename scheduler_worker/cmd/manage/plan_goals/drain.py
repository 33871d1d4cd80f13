"""The command `scheduler-manage plan drain`."""

import argparse

from scheduler_worker.cmd.manage import plan_flags
from scheduler_worker.cmd.manage.base import Arguments
from scheduler_worker.cmd.manage.plans import PlanCommand
from scheduler_worker.planning.moves import goals
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.plan import Plan


class Drain(PlanCommand):
    """Plan to empty hosts, moving other instances only where that is the way."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        plan_flags.add_hosts(parser)

    def plan(self, mover: Mover, args: Arguments) -> Plan:
        return goals.drain(mover, plan_flags.nodes_named(mover, args, "drain"))
