"""The commands `scheduler-manage aggregate list`, `aggregate set` and `aggregate delete`."""

import argparse
from collections.abc import Sequence
from typing import Any

from scheduler_worker.client import InvalidRequest
from scheduler_worker.cmd.manage.base import Arguments, Command, Row, key_value
from scheduler_worker.cmd.manage.listing import (
    Column,
    FilteredListing,
    host_test,
)
from scheduler_worker.cmd.manage.workers import Workers, connect
from scheduler_worker.model.text import counted, some_of


class ListAggregates(FilteredListing):
    """List the aggregates."""

    columns = ("id", "name", "hosts", "metadata")
    table = (
        Column("id"),
        Column("name"),
        Column("hosts"),
        Column("metadata", text=lambda metadata: some_of(list(map("=".join, metadata.items())))),
    )

    def rows(self, args: Arguments) -> list[Row]:
        with connect(self.app) as workers:
            is_chosen = host_test(workers, args.where)
            return [each for each in workers.list_aggregates() if is_chosen(each["hosts"])]

    def summary(self, rows: Sequence[Row]) -> list[str]:
        hosts = counted(len({host for row in rows for host in row["hosts"]}), "host")
        return [f"{counted(len(rows), 'aggregate')}, of {hosts}." if rows else "No aggregates."]


class SetAggregate(Command):
    """Create an aggregate, or change the one with this name or id.

    Beside Nova, use `openstack aggregate` instead: the bridge publishes Nova's whole set.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("name", help="The aggregate's name or id.")
        parser.add_argument("--zone", help="Make it this availability zone.")
        for flag, metavar, kind, text in (
            ("--host", "HOST", str, "Add a host."),
            ("--remove-host", "HOST", str, "Remove a host."),
            ("--property", "KEY=VALUE", key_value, "Set metadata."),
            ("--remove-property", "KEY", str, "Remove metadata."),
        ):
            parser.add_argument(
                flag, metavar=metavar, type=kind, action="append", default=[], help=text
            )

    def take_action(self, parsed_args: Arguments) -> None:
        args = parsed_args
        with connect(self.app) as workers:
            _refuse_beside_nova(workers)
            old = _find(workers, args.name) or {"name": args.name, "hosts": [], "metadata": {}}
            metadata = old["metadata"] | dict(args.property)
            if args.zone:
                metadata["availability_zone"] = args.zone
            hosts = {*old["hosts"], *args.host}
            if absent := ({*args.remove_host} - hosts) | ({*args.remove_property} - {*metadata}):
                raise InvalidRequest(f"Aggregate {args.name} has no {', '.join(sorted(absent))}.")
            hosts.difference_update(args.remove_host)
            metadata = {key: metadata[key] for key in metadata.keys() - {*args.remove_property}}
            workers.store_aggregate(old | {"hosts": sorted(hosts), "metadata": metadata})


class DeleteAggregate(Command):
    """Delete an aggregate."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("name", help="The aggregate's name or id.")

    def take_action(self, parsed_args: Arguments) -> None:
        with connect(self.app) as workers:
            _refuse_beside_nova(workers)
            aggregate = _find(workers, parsed_args.name)
            if aggregate is None:
                raise InvalidRequest(f"No aggregate has the name or id {parsed_args.name!r}.")
            workers.remove_aggregate(aggregate["id"])


def _refuse_beside_nova(workers: Workers) -> None:
    if workers.is_behind_nova():
        raise InvalidRequest(
            "The Nova bridge would undo this, as it publishes Nova's whole set of aggregates. "
            "Use `openstack aggregate`."
        )


def _find(workers: Workers, name: str) -> dict[str, Any] | None:
    aggregates = workers.list_aggregates()
    found = [each for each in aggregates if name in (each["id"], each["uuid"])] or [
        each for each in aggregates if name == each["name"]
    ]
    if len(found) > 1:
        raise InvalidRequest(f"Several aggregates are named {name!r}: use an id.")
    return found[0] if found else None
