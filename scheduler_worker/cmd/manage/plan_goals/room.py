"""The command `scheduler-manage plan room`."""

from scheduler_worker.client.request import to_arguments
from scheduler_worker.cmd.manage import placing
from scheduler_worker.cmd.manage.base import Arguments
from scheduler_worker.cmd.manage.plans import PlanCommand
from scheduler_worker.planning.moves import goals
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.plan import Plan
from scheduler_worker.service.configuration import request_reader


class Room(placing.TakesARequest, PlanCommand):
    """Plan the moves that would make a request fit."""

    def is_behind_nova(self, args: Arguments) -> bool:
        return self.app.credentials.are_given if args.fleet else super().is_behind_nova(args)

    def plan(self, mover: Mover, args: Arguments) -> Plan:
        request = request_reader(self.conf).read(**to_arguments(placing.request_from(args)))
        return goals.room(mover, request)
