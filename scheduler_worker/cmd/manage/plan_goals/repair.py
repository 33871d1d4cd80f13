"""The command `scheduler-manage plan repair`."""

from scheduler_worker.cmd.manage.base import Arguments
from scheduler_worker.cmd.manage.plans import PlanCommand
from scheduler_worker.engine.filters.server_groups import by_aggregate
from scheduler_worker.planning.moves import repairing
from scheduler_worker.planning.moves.groups import Groups
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.plan import Plan


class Repair(PlanCommand):
    """Plan to mend every hard group policy and requested zone, and the reserve for failures."""

    def plan(self, mover: Mover, args: Arguments) -> Plan:
        return repairing.repair(mover, Groups(mover, by_aggregate(self.conf)))
