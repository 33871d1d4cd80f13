"""The command `scheduler-manage plan room`."""

import argparse

from scheduler_worker import client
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

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        placing.add_refused(parser)

    def plan(self, mover: Mover, args: Arguments) -> Plan:
        # With --apply this is called many times, and standard input can be read only once.
        if self._request is None:
            self._request = request_reader(self.conf).read(**to_arguments(self._keywords(args)))
        return goals.room(mover, self._request)

    def _keywords(self, args: Arguments) -> client.Request:
        if not args.refused:
            return placing.request_from(args)
        placing.check_refused_stands_alone(args)
        return placing.refused_request(self.app, args.refused)
