"""scheduler-manage claim ... and instance forget"""

import argparse
import logging
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from scheduler_worker.cmd.manage.base import Arguments, Row, Showing
from scheduler_worker.cmd.manage.listing import (
    Column,
    FilteredListing,
    host_test,
    to_the_second,
)
from scheduler_worker.cmd.manage.workers import connect
from scheduler_worker.model.amounts import all_needed
from scheduler_worker.model.text import counted

LOG = logging.getLogger(__name__)

_WHY_NOT_FORGOTTEN = {
    "running": "Instance %r is kept, as its host still reports it.",
    "unknown": "The ledger has no record of instance %r.",
}


class ListClaims(FilteredListing):
    """List the claims that no report has confirmed yet."""

    columns = ("instance_uuid", "host", "nodename", "resources", "groups", "expires_at")
    table = (
        Column("instance_uuid", "instance"),
        Column("host"),
        Column("expires_at", "expires (UTC)", to_the_second),
        Column("resources", text=all_needed),
    )

    def rows(self, args: Arguments) -> Iterator[Row]:
        with connect(self.app) as workers:
            is_chosen = host_test(workers, args.where)
            claims = [each for each in workers.list_claims() if is_chosen([each["host"]])]
        for claim in claims:
            expiry = datetime.fromtimestamp(claim["expires_at"], UTC)
            yield claim | {
                "nodename": claim["node"],
                "groups": sorted(claim.get("groups", ())),
                "expires_at": expiry.isoformat(timespec="seconds"),
            }

    def summary(self, rows: Sequence[Row]) -> list[str]:
        hosts = counted(len({row["host"] for row in rows}), "host")
        return [f"{counted(len(rows), 'open claim')}, on {hosts}." if rows else "No open claims."]


class ReleaseClaims(Showing):
    """Release the claims of instances that will not be built. Exits 1 if one had none."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("instance_uuids", metavar="UUID", nargs="+", help="An instance.")

    def fields(self, args: Arguments) -> Row:
        with connect(self.app) as workers:
            released = workers.release(args.instance_uuids)
        self.exit_status = int(released < len(set(args.instance_uuids)))
        if self.exit_status:
            LOG.error(
                "Not every instance had an open claim. To free the slot and the groups of one that "
                "has run and is gone, use 'instance forget'."
            )
        return {"released": released}


class ForgetInstances(Showing):
    """Free the slots and groups of deleted instances whose host is gone, or lists no instances."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("instance_uuids", metavar="UUID", nargs="+", help="An instance.")

    def fields(self, args: Arguments) -> Row:
        with connect(self.app) as workers:
            fates = workers.forget(args.instance_uuids)
        for uuid, fate in fates.items():
            if fate in _WHY_NOT_FORGOTTEN:
                LOG.error(_WHY_NOT_FORGOTTEN[fate], uuid)
                self.exit_status = 1
        return {"forgotten": list(fates.values()).count("forgotten")}
