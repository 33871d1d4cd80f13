"""scheduler-manage claim ..."""

import argparse
from collections.abc import Iterator
from datetime import UTC, datetime

from scheduler_worker.cmd.manage.base import Arguments, Listing, Row, Showing
from scheduler_worker.cmd.manage.workers import connect


class ListClaims(Listing):
    """List the claims that no report has confirmed yet."""

    columns = ("instance_uuid", "host", "nodename", "resources", "groups", "expires_at")

    def rows(self, args: Arguments) -> Iterator[Row]:
        with connect(self.app) as workers:
            claims = workers.list_claims()
        for claim in claims:
            expiry = datetime.fromtimestamp(claim["expires_at"], UTC)
            yield claim | {
                "nodename": claim["node"],
                "groups": sorted(claim.get("groups", ())),
                "expires_at": expiry.isoformat(timespec="seconds"),
            }


class ReleaseClaims(Showing):
    """Release the claims of instances that will not be built. Exits 1 if one had none."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("instance_uuids", metavar="UUID", nargs="+", help="An instance.")

    def fields(self, args: Arguments) -> Row:
        with connect(self.app) as workers:
            released = workers.release(args.instance_uuids)
        self.exit_status = int(released < len(set(args.instance_uuids)))
        return {"released": released}
