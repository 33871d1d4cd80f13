"""The command `scheduler-manage plan consolidate`."""

from scheduler_worker.cmd.manage.base import Arguments
from scheduler_worker.cmd.manage.plans import PlanCommand
from scheduler_worker.planning.moves import levelling
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.plan import Plan


class Consolidate(PlanCommand):
    """Plan to use the fewest hosts."""

    def plan(self, mover: Mover, args: Arguments) -> Plan:
        return levelling.consolidate(mover)
