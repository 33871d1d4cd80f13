"""scheduler-manage plan ..., survive and group ..."""

import abc
import argparse
import functools
import logging
import math
import random
from collections.abc import Iterable, Iterator

from msgspec.structs import replace
from oslo_config import cfg

from scheduler_worker.bus.wire.instances import request_of
from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.client.request import to_arguments
from scheduler_worker.cmd.manage import fleet_changes, placing
from scheduler_worker.cmd.manage.base import (
    Arguments,
    Command,
    Listing,
    Narrated,
    Row,
    Showing,
    key_value,
)
from scheduler_worker.cmd.manage.hosts import export
from scheduler_worker.cmd.manage.inputs.fleets import read_export, read_fleet
from scheduler_worker.cmd.manage.narration import columns
from scheduler_worker.cmd.manage.simulate import charts
from scheduler_worker.cmd.manage.workers import DECISION_SECONDS, connect
from scheduler_worker.engine.filters.rules import division
from scheduler_worker.engine.filters.server_groups import by_aggregate
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.planning import failover as survival
from scheduler_worker.planning.moves import balancing, facts, goals, levelling, repairing
from scheduler_worker.planning.moves.groups import Groups, Standing
from scheduler_worker.planning.moves.guests import Guests
from scheduler_worker.planning.moves.migration import MigrationRules
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.plan import Plan, PlannedMove
from scheduler_worker.plugin import HostState
from scheduler_worker.service.configuration import cache_settings, load_engine, request_reader
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.snapshot import Snapshot
from scheduler_worker.state.topology.domains import Domains

LOG = logging.getLogger(__name__)

# Most plans have none of these, and then do not print them.
_RARE_FIELDS = ("drain_nodes", "node_uuids")


def mover_for(conf: cfg.ConfigOpts, snapshot: Snapshot) -> Mover:
    cache = snapshot.restore(replace(cache_settings(conf), claims_are_builds=False))
    engine, draft = load_engine(conf, random.Random(0)), Draft(cache, snapshot.taken_at)
    read_request = functools.partial(request_of, reader=request_reader(conf))
    guests = Guests(engine, cache, read_request, conf.moves.may_read_tenant_keys)
    return Mover(engine, draft, guests, MigrationRules.from_conf(conf), by_aggregate(conf))


def describe(plan: Plan, may_cross_zones: bool = False) -> Iterator[str]:
    if plan.moves:
        table = [(m.wave, m.instance, m.source, _target(m), m.reason) for m in plan.moves]
        yield from columns([("wave", "instance", "from", "to", "reason"), *table], "><<<<")
    counts = (len(plan.moves), "move"), (len({move.wave for move in plan.moves}), "wave")
    moves, waves = (f"{count} {noun}{'s' * (count != 1)}" for count, noun in counts)
    yield f"{moves} in {waves}." if plan.moves else "No moves."
    crossings = sum(move.new_zone is not None for move in plan.moves)
    if crossings or (may_cross_zones and plan.moves):
        yield f"{crossings} of {moves} {'changes' if crossings == 1 else 'change'} zone."
    if plan.stuck:
        yield "Stuck:"
        if rows := [(each.instance, each.reason) for each in plan.stuck if each.instance]:
            yield from columns(rows, "<<")
        yield from (f"  {each.reason}" for each in plan.stuck if not each.instance)


def _target(move: PlannedMove) -> str:
    return move.target if move.new_zone is None else f"{move.target} (zone {move.new_zone})"


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


class _OnASnapshot(Command):
    """Works in this process, so no call to a worker waits for it."""

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--fleet", metavar="FILE", help="Hosts as for `simulate`, in place of a worker's."
        )
        fleet_changes.add_flags(parser)
        return parser

    def mover(self, args: Arguments) -> Mover:
        self.conf = self.app.load_config(cache_settings, request_reader, load_engine)
        if args.fleet:
            fleet = read_fleet(args.fleet)
        else:
            with connect(self.app, DECISION_SECONDS) as workers:
                fleet = read_export(export(workers))
        return mover_for(self.conf, fleet_changes.apply(fleet, args, self.conf))

    def groups(self, mover: Mover) -> Groups:
        return Groups(mover, by_aggregate(self.conf))

    def admit(self, unknowns: Iterable[str]) -> None:
        """Says which facts are lacking. What is known is printed all the same."""
        for sentence in unknowns:
            LOG.error("%s", sentence)
            self.exit_status = 1


class _Planning(_OnASnapshot, Narrated):
    @abc.abstractmethod
    def plan(self, mover: Mover, args: Arguments) -> Plan: ...

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--max-moves",
            metavar="N",
            type=whole_number,
            default=math.inf,
            help="The most moves that the plan may have.",
        )
        parser.add_argument(
            "--cross-zones",
            action="store_true",
            help="Let an instance that asked for no availability zone leave the one that it is in.",
        )
        parser.add_argument("--chart", metavar="FILE", help="Draw the load before and after.")
        return parser

    def fields(self, args: Arguments) -> Row:
        chart = charts(args.chart) if args.chart else None
        mover = self.mover(args)
        mover.max_moves, before = args.max_moves, balancing.loads(mover.fleet)
        mover.crosses_zones = self._may_cross_zones = args.cross_zones
        self._plan = self.plan(mover, args)
        if chart:
            hosts = [node.nodename for node in mover.fleet.nodes]
            chart.draw_loads(hosts, before, balancing.loads(mover.fleet), args.chart)
        self.exit_status = int(bool(self._plan.stuck))
        fields = dict(plain(self._plan))
        return {name: each for name, each in fields.items() if each or name not in _RARE_FIELDS}

    def lines(self, fields: Row) -> Iterator[str]:
        return describe(self._plan, self._may_cross_zones)


class Drain(_Planning):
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


class Repair(_Planning):
    """Plan to end every breach of a hard group policy or a requested zone."""

    def plan(self, mover: Mover, args: Arguments) -> Plan:
        return repairing.repair(mover, self.groups(mover))


class Room(placing.TakesARequest, _Planning):
    """Plan the moves that would make a request fit."""

    def is_behind_nova(self, args: Arguments) -> bool:
        return self.app.credentials.are_given if args.fleet else super().is_behind_nova(args)

    def plan(self, mover: Mover, args: Arguments) -> Plan:
        request = request_reader(self.conf).read(**to_arguments(placing.request_from(args)))
        return goals.room(mover, request)


class Consolidate(_Planning):
    """Plan to use the fewest hosts."""

    def plan(self, mover: Mover, args: Arguments) -> Plan:
        return levelling.consolidate(mover)


class Balance(_Planning):
    """Plan to even out the load."""

    def plan(self, mover: Mover, args: Arguments) -> Plan:
        return levelling.balance(mover)


class Survive(_OnASnapshot, Listing):
    """For each host or domain, count the instances that would find no place if it failed."""

    columns = ("domain", "homeless", "instances", "reasons")

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--scope", metavar="KEY", default="host", help="What fails together, such as rack."
        )

    def rows(self, args: Arguments) -> Iterator[Row]:
        mover = self.mover(args)
        domains = division("" if args.scope == "host" else args.scope)(mover.fleet)
        if not domains.has_any.any():
            raise InvalidRequest(f"--scope: no host has the metadata key {args.scope!r}")
        self.admit(facts.unknown_requests(mover, mover.fleet.nodes))
        mover.crosses_zones = True  # as Nova would, when it builds them again
        for loss in survival.survive(mover, domains):
            self.exit_status |= bool(loss.homeless or loss.unlisted)
            unknown = f"at least {loss.unlisted} whose names and sizes are not known"
            yield {
                "domain": loss.domain,
                "homeless": len(loss.homeless) + loss.unlisted,
                "instances": sorted(loss.homeless),
                "reasons": loss.homeless | ({"(unlisted)": unknown} if loss.unlisted else {}),
            }


class ListGroups(_OnASnapshot, Listing):
    """List the server groups, and whether each one's policy is kept."""

    columns = ("id", "policy", "scope", "members", "domains", "is_kept")

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--broken", action="store_true", help="Only broken policies.")

    def rows(self, args: Arguments) -> Iterator[Row]:
        groups = self.groups(mover := self.mover(args))
        self.admit(facts.unknown_instances(mover, mover.fleet.nodes))
        self.admit(groups.unknown_policies(groups.by_id))
        for each in groups:
            if each.is_broken or not args.broken:
                yield _summary(each) | {"members": len(each.members)}


class ShowGroup(_OnASnapshot, Showing):
    """Show a server group's members, their domains, and whether its policy is kept."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("id", help="The group's id.")

    def fields(self, args: Arguments) -> Row:
        groups = self.groups(mover := self.mover(args))
        self.admit(facts.unknown_instances(mover, mover.fleet.nodes))
        if args.id not in groups.by_id:
            raise InvalidRequest(f"No instance is known to be in group {args.id!r}.")
        self.admit(groups.unknown_policies([args.id]))
        standing = groups.standing(args.id)
        members = [
            {"instance": uuid, "host": nodes[0].host, "domains": standing.domains_of(uuid)}
            for uuid, nodes in sorted(standing.members.items())
        ]
        return _summary(standing) | {"max_server_per_host": standing.limit, "members": members}


def _summary(standing: Standing) -> dict[str, object]:
    return {
        "id": standing.group.id,
        "policy": standing.group.policy or None,
        "scope": standing.domains.noun,
        "domains": list(filter(None, standing.by_domain)),
        "is_kept": not standing.is_broken if standing.group.policy else None,
    }
