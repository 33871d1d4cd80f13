"""The command `scheduler-manage survive`."""

import argparse
from collections.abc import Iterator

from scheduler_worker.cmd.manage.base import Arguments, Listing, Row
from scheduler_worker.cmd.manage.snapshots import SnapshotCommand, mover_for
from scheduler_worker.engine.filters.rules import division
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.planning import failover
from scheduler_worker.planning.moves import facts
from scheduler_worker.planning.moves.restrictions import Restrictions


class Survive(SnapshotCommand, Listing):
    """For each host or domain, count the instances that would find no place if it failed."""

    columns = ("domain", "homeless", "instances", "reasons")

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--scope", metavar="KEY", default="host", help="What fails together, such as rack."
        )

    def rows(self, args: Arguments) -> Iterator[Row]:
        # When Nova evacuates an instance that asked for no zone, it may choose any zone.
        mover = mover_for(self.conf, self.snapshot(args), Restrictions(crosses_zones=True))
        domains = division("" if args.scope == "host" else args.scope)(mover.fleet)
        if not domains.has_any.any():
            raise InvalidRequest(f"--scope: no host has the metadata key {args.scope!r}")
        self.report_unknowns(facts.unknown_requests(mover, mover.fleet.nodes))
        for loss in failover.survive(mover, domains):
            self.exit_status |= bool(loss.homeless or loss.unlisted)
            unknown = f"at least {loss.unlisted} whose names and sizes are not known"
            yield {
                "domain": loss.domain,
                "homeless": len(loss.homeless) + loss.unlisted,
                "instances": sorted(loss.homeless),
                "reasons": loss.homeless | ({"(unlisted)": unknown} if loss.unlisted else {}),
            }
