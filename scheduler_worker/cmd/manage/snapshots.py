"""The base of the commands that work on a snapshot of the fleet: plans, survive and groups."""

import argparse
import functools
import logging
import random

from msgspec.structs import replace
from oslo_config import cfg

from scheduler_worker.bus.wire.instances import request_of
from scheduler_worker.cmd.manage import Manage, fleet_changes, fleet_flags
from scheduler_worker.cmd.manage.base import Arguments, Command
from scheduler_worker.cmd.manage.inputs.fleets import read_export, read_fleet
from scheduler_worker.cmd.manage.workers import DECISION_SECONDS, Workers, connect
from scheduler_worker.engine.filters.server_groups import by_aggregate
from scheduler_worker.planning.failover.check import without_failover
from scheduler_worker.planning.failover.reserve import Reserve
from scheduler_worker.planning.moves.guests import Guests
from scheduler_worker.planning.moves.migration import MigrationRules
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.restrictions import Restrictions
from scheduler_worker.service.configuration import (
    cache_settings,
    failover_judge,
    load_engine,
    request_reader,
    rules_of,
)
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.snapshot import Snapshot

LOG = logging.getLogger(__name__)

_UNRESTRICTED = Restrictions()


def mover_for(
    conf: cfg.ConfigOpts, snapshot: Snapshot, restrictions: Restrictions = _UNRESTRICTED
) -> Mover:
    """Builds what tries out moves on a private copy of the snapshot."""
    cache = snapshot.restore(replace(cache_settings(conf), claims_are_builds=False))
    # The seed is fixed, so that the same fleet always gives the same plan.
    engine, draft = load_engine(conf, random.Random(0)), Draft(cache, snapshot.taken_at)
    read_request = functools.partial(request_of, reader=request_reader(conf))
    failed_targets = restrictions.setbacks.failed_targets
    guests = Guests(engine, cache, read_request, conf.moves.may_read_tenant_keys, failed_targets)
    rules = MigrationRules.from_conf(conf)
    return Mover(engine, draft, guests, rules, by_aggregate(conf), restrictions)


def reserve_for(conf: cfg.ConfigOpts, mover: Mover, scope: str) -> Reserve:
    """Returns the mover's reserve if it has this scope, and otherwise one that nothing enforces."""
    if mover.reserve and mover.reserve.scope == scope:
        return mover.reserve
    return Reserve(scope, failover_judge(conf, without_failover(mover.engine)), mover.draft.cache)


def planning_conf(app: Manage) -> cfg.ConfigOpts:
    return app.load_config(cache_settings, request_reader, load_engine)


def fresh_snapshot(workers: Workers) -> Snapshot:
    """Returns a snapshot that shows all that Nova's API has finished, such as our last move."""
    return read_export(workers.export_parts(is_fresh=True))


def fleet_from(
    app: Manage, path: str | None, conf: cfg.ConfigOpts | None = None, is_fresh: bool = False
) -> Snapshot:
    """Reads a fleet file or, with no path, the cache of a worker, which should go by `conf` too."""
    if path:
        return read_fleet(path)
    with connect(app, DECISION_SECONDS) as workers:
        fleet = read_export(workers.export_parts(is_fresh))
    if conf is not None and workers.rules is not None:
        _warn_of_differences(set(rules_of(load_engine(conf))), set(workers.rules))
    return fleet


def _warn_of_differences(ours: set[str], theirs: set[str]) -> None:
    for whose, rules in (
        ("Only the worker has", theirs - ours),
        ("Only your files have", ours - theirs),
    ):
        if rules:
            LOG.warning(
                "This answer goes by your config files, which are not the worker's. %s %s.",
                *(whose, ", ".join(sorted(rules))),
            )


class PlanningCommand(Command):
    """A command that computes in its own process, so that it does not hold up a worker."""

    @functools.cached_property
    def conf(self) -> cfg.ConfigOpts:
        return planning_conf(self.app)


class SnapshotCommand(PlanningCommand):
    """A command that can also work on a fleet file, or on a fleet as it might be."""

    # An operator often plans straight after a change in Nova, such as enabling a host.
    waits_for_nova = True

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        fleet_flags.add_flags(parser)
        return parser

    def snapshot(self, args: Arguments) -> Snapshot:
        """Reads the fleet from --fleet or else from a worker, and applies the what-if flags."""
        conf = self.conf  # A bad config is reported before any worker is called.
        fleet = fleet_from(self.app, args.fleet, conf, is_fresh=self.waits_for_nova)
        return fleet_changes.apply(fleet, args, conf)
