"""The command `scheduler-manage plan relieve`."""

import argparse

import numpy as np

from scheduler_worker.cmd.manage import plan_flags
from scheduler_worker.cmd.manage.base import Arguments
from scheduler_worker.cmd.manage.plans import PlanCommand
from scheduler_worker.cmd.manage.workers import Workers
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.maintenance import OPEN_STAGES
from scheduler_worker.planning.moves import relieving
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.plan import Plan
from scheduler_worker.plugin import Column


class Relieve(PlanCommand):
    """Plan to cool the hosts whose CPUs are measured to be hot: these, or all."""

    gives_way = True
    chart_meaning = "Expected CPU load"

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        plan_flags.add_hosts(parser)
        parser.add_argument(
            "--during-maintenance",
            action="store_true",
            help="With --apply, move servers even though a maintenance run has not finished.",
        )

    def plan(self, mover: Mover, args: Arguments) -> Plan:
        named = plan_flags.nodes_of_hosts(mover, args.hosts)
        return relieving.relieve(mover, named or mover.nodes_in_scope, are_named=bool(named))

    def charted(self, mover: Mover) -> tuple[Column, str]:
        loads = np.where(mover.has_known_load, mover.fleet.loads.expected, 0)
        hot = np.count_nonzero(loads > mover.fleet.settings.load.hot)
        return loads, f"{hot:,} hot, and {np.count_nonzero(~mover.has_known_load):,} not known"

    def check_may_move(self, workers: Workers, args: Arguments) -> None:
        for run in () if args.during_maintenance else workers.list_maintenance():
            if any(run[stage] for stage in (*OPEN_STAGES, "failed")):
                raise InvalidRequest(
                    f"Nothing was moved, as the maintenance run {run['name']!r} has not finished. "
                    "Finish or delete it, or give --during-maintenance."
                )
