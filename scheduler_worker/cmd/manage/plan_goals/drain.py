"""The command `scheduler-manage plan drain`."""

import argparse

from scheduler_worker.cmd.manage.base import Arguments, key_value
from scheduler_worker.cmd.manage.plans import PlanCommand
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.planning.moves import goals
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.plan import Plan
from scheduler_worker.plugin import HostState
from scheduler_worker.state.topology.domains import Domains


class Drain(PlanCommand):
    """Plan to empty hosts, moving other instances only where that is the way."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("hosts", metavar="HOST", nargs="*", help="A host, or one of its nodes.")
        parser.add_argument(
            "--where",
            metavar="KEY=VALUE",
            type=key_value,
            action="append",
            default=[],
            help="The hosts with this label or aggregate metadata. If repeated, with all of them.",
        )

    def plan(self, mover: Mover, args: Arguments) -> Plan:
        fleet, nodes = mover.fleet, list[HostState]()
        if not (args.hosts or args.where):
            raise InvalidRequest("Name the hosts to drain, or give --where KEY=VALUE.")
        for name in args.hosts:
            if not fleet.named(name):
                raise InvalidRequest(f"No host is named {name!r}.")
            nodes += fleet.nodes_of(name) or fleet.named(name)
        if args.where:
            tests = [(Domains.by_metadata(fleet, key).of, value) for key, value in args.where]
            if not (found := [n for n in fleet.nodes if all(v in of(n) for of, v in tests)]):
                raise InvalidRequest(f"No host has {' and '.join(map('='.join, args.where))}.")
            nodes += found
        return goals.drain(mover, nodes)
