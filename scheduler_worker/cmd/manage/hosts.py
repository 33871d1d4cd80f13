"""scheduler-manage host ..."""

import argparse
import json
import logging
from collections.abc import Iterator
from typing import Any

from scheduler_worker.client import InvalidRequest
from scheduler_worker.cmd.manage.base import Arguments, Command, Listing, Row, Showing
from scheduler_worker.cmd.manage.workers import Workers, connect
from scheduler_worker.engine.filters.spelling import did_you_mean, suggest
from scheduler_worker.model.report import DISK_GB, HOST_STATES, MEMORY_MB, VCPU

LOG = logging.getLogger(__name__)

_PREFIXES = {VCPU: "vcpus", MEMORY_MB: "ram", DISK_GB: "disk"}


class ListHosts(Listing):
    """List the nodes in the cache. Used figures include claims, and limits include overcommit.

    `load` is the percentage of the vCPUs that is measured to be busy.
    """

    columns = (
        "host",
        "nodename",
        "state",
        "zones",
        "instances",
        *(f"{prefix}_{figure}" for prefix in _PREFIXES.values() for figure in ("used", "limit")),
        "report_age",
        "load",
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--state", choices=HOST_STATES, help="Only these.")
        parser.add_argument("--availability-zone", metavar="ZONE", help="Only this zone.")

    def rows(self, args: Arguments) -> Iterator[Row]:
        with connect(self.app) as workers:
            nodes = workers.list_hosts()
        zone, zones = args.availability_zone, {each for node in nodes for each in node["zones"]}
        if zone and zone not in zones:
            LOG.warning("No host is in the zone %r.%s", zone, did_you_mean(suggest([zone], zones)))
        for node in nodes:
            if args.state in (None, node["state"]) and (
                args.availability_zone in (None, *node["zones"])
            ):
                yield node | {
                    f"{prefix}_{figure}": None if amount is None else round(amount)
                    for resource, prefix in _PREFIXES.items()
                    for figure, amount in node["resources"][resource].items()
                }


class ShowHost(Showing):
    """Show one node: its last report, its load, its aggregates and the claims on it."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("host", help="The name of a host, or of one of its nodes.")

    def fields(self, args: Arguments) -> Row:
        with connect(self.app) as workers:
            nodes = workers.show_host(args.host)
        exact = [node for node in nodes if node["nodename"] == args.host]
        if len(exact or nodes) > 1:
            names = ", ".join(node["nodename"] for node in nodes)
            raise InvalidRequest(f"{args.host} has several nodes; name one of: {names}")
        (node,) = exact or nodes
        del node["host_type_record"]
        if args.formatter == "table":
            node["report"] = _in_brief(node["report"])
            node["claims"] = [
                {name: claim.get(name) for name in ("instance_uuid", "resources")}
                for claim in node["claims"]
            ]
        return node


def _in_brief(report: dict[str, Any]) -> dict[str, Any]:
    """The report without its empty fields, and with counts in place of the long lists."""
    bulky = ("instances", "consumers", "numa_cells", "pci_device_pools", "cpu_info")
    return {
        name: f"{len(value)} (see -f json)" if name in bulky else value
        for name, value in report.items()
        if value not in ([], {})
    }


class ExportHosts(Command):
    """Print the whole cache as JSON, which `simulate` takes as a fleet."""

    def take_action(self, parsed_args: Arguments) -> None:
        with connect(self.app) as workers:
            print(json.dumps(export(workers)), file=self.app.stdout)


def export(workers: Workers, is_fresh: bool = False) -> dict[str, Any]:
    """One worker's whole cache, at one moment."""
    parts = workers.export_parts(is_fresh)
    whole = next(parts)
    for part in parts:
        for key, rows in part.items():
            if isinstance(rows, list):
                whole[key] += rows
    return whole
