"""The command `scheduler-manage survive`."""

import argparse
from collections.abc import Iterator, Sequence

from scheduler_worker.cmd.manage.base import Arguments, Listing, Row
from scheduler_worker.cmd.manage.snapshots import SnapshotCommand, mover_for
from scheduler_worker.engine.filters.rules import division
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.planning.failover.check import without_failover
from scheduler_worker.planning.failover.reserve import Reserve
from scheduler_worker.planning.failover.survival import survive
from scheduler_worker.planning.moves import facts
from scheduler_worker.planning.moves.restrictions import Restrictions
from scheduler_worker.service.configuration import failover_judge, failover_scope


class Survive(SnapshotCommand, Listing):
    """For each host or domain, count the instances that would find no place if it failed."""

    columns: Sequence[str] = (
        "domain",
        "homeless",
        "instances",
        "no_room",
        "unrebuildable",
        "reasons",
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--scope",
            metavar="KEY",
            help="What fails together, such as rack. By default, `[failover] scope` or else host.",
        )

    def rows(self, args: Arguments) -> Iterator[Row]:
        # When Nova evacuates an instance that asked for no zone, it may choose any zone.
        mover = mover_for(self.conf, self.snapshot(args), Restrictions(crosses_zones=True))
        scope = args.scope or failover_scope(self.conf) or "host"
        domains = division("" if scope == "host" else scope)(mover.fleet)
        if not domains.has_any.any():
            given_by = "--scope" if args.scope else "[failover] scope"
            raise InvalidRequest(f"{given_by}: no host has the metadata key {scope!r}")
        reserve = mover.reserve
        if args.formatter == "table" and not (args.columns or args.sort_columns):
            # The other columns name every instance too, and the table is wide enough.
            self.columns = tuple(name for name in self.columns if name != "instances")
        if not (reserve and reserve.scope == scope):
            judge = failover_judge(self.conf, without_failover(mover.engine))
            reserve = Reserve(scope, judge, mover.draft.cache)
        self.report_unknowns(facts.unknown_requests(mover, mover.fleet.nodes))
        for loss in survive(mover, domains, reserve):
            self.exit_status |= bool(loss.homeless or loss.unlisted)
            unknown = f"at least {loss.unlisted} whose names and sizes are not known"
            yield {
                "domain": loss.domain,
                "homeless": len(loss.homeless) + loss.unlisted,
                "instances": sorted(loss.homeless),
                "no_room": sorted(loss.homeless.keys() - loss.unrebuildable - loss.undescribed),
                "unrebuildable": sorted(loss.unrebuildable),
                "reasons": loss.homeless | ({"(unlisted)": unknown} if loss.unlisted else {}),
            }
