"""The command `scheduler-manage plan room`."""

from scheduler_worker.client.request import to_arguments
from scheduler_worker.cmd.manage import placing
from scheduler_worker.cmd.manage.base import Arguments
from scheduler_worker.cmd.manage.plans import PlanCommand
from scheduler_worker.planning.moves import goals
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.plan import Plan
from scheduler_worker.plugin import Request
from scheduler_worker.service.configuration import request_reader


class Room(placing.TakesARequest, PlanCommand):
    """Plan the moves that would make a request fit."""

    _request: Request | None = None

    def is_behind_nova(self, args: Arguments) -> bool:
        return self.app.credentials.are_given if args.fleet else super().is_behind_nova(args)

    def plan(self, mover: Mover, args: Arguments) -> Plan:
        # With --apply this is called many times, and standard input can be read only once.
        if self._request is None:
            arguments = to_arguments(placing.request_from(args))
            self._request = request_reader(self.conf).read(**arguments)
        return goals.room(mover, self._request)
