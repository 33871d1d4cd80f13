"""scheduler-manage host ..."""

import argparse
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from scheduler_worker.client import InvalidRequest
from scheduler_worker.cmd.manage import fleet_flags
from scheduler_worker.cmd.manage.base import Arguments, Command, Row, Showing
from scheduler_worker.cmd.manage.listing import (
    Choices,
    Column,
    FilteredListing,
    percent,
)
from scheduler_worker.cmd.manage.narration import other_nodename
from scheduler_worker.cmd.manage.workers import Workers, connect
from scheduler_worker.engine.filters.spelling import did_you_mean, suggest
from scheduler_worker.model import progress
from scheduler_worker.model.amounts import all_needed
from scheduler_worker.model.report import DISK_GB, HOST_STATES, MEMORY_MB, VCPU
from scheduler_worker.model.text import counted, ram_size

LOG = logging.getLogger(__name__)

_PREFIXES = {VCPU: "vcpus", MEMORY_MB: "ram", DISK_GB: "disk"}


def _held(amounts: dict[str, int]) -> str:
    """Of the room that is held, the table has space for the RAM alone."""
    return ram_size(amounts[MEMORY_MB]) if MEMORY_MB in amounts else all_needed(amounts)


class ListHosts(FilteredListing):
    """List the nodes in the cache. Used figures include claims, and limits include overcommit.

    `cpu`, `ram` and `disk` are the used shares of those limits. `held` is the part of the used room
    that holds keep free. `load` is the percentage of the vCPUs that is measured to be busy.
    """

    columns = (
        *("host", "nodename", "state", "zones", "instances"),
        *(f"{prefix}_{figure}" for prefix in _PREFIXES.values() for figure in ("used", "limit")),
        *("report_age", "load", "rack"),
        *(f"{prefix}_used_percent" for prefix in _PREFIXES.values()),
        *("held", "why_not_up", "hot", "overfull"),
    )
    table = (
        Column("host"),
        Column("other_nodename", "node"),
        Column("state"),
        Column("zones", "zone"),
        Column("rack"),
        Column("instances", "vms"),
        Column("vcpus_used_percent", "cpu", percent),
        Column("ram_used_percent", "ram", percent),
        Column("disk_used_percent", "disk", percent),
        Column("load", "load", percent),
        Column("held", "held", _held),
        Column("why_not_up", "why not up"),
    )
    choices: ClassVar[Choices] = {"state": HOST_STATES}

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--state", choices=HOST_STATES, help="Only these.")
        parser.add_argument("--availability-zone", metavar="ZONE", help="Only this zone.")
        fleet_flags.add_flags(parser)

    def rows(self, args: Arguments) -> Iterator[Row]:
        nodes = self._nodes(args)
        zone, zones = args.availability_zone, {each for node in nodes for each in node["zones"]}
        if zone and zone not in zones:
            LOG.warning("No host is in the zone %r.%s", zone, did_you_mean(suggest([zone], zones)))
        for node in nodes:
            if args.state in (None, node["state"]) and zone in (None, *node["zones"]):
                yield _row(node)

    def _nodes(self, args: Arguments) -> list[dict[str, Any]]:
        if not fleet_flags.is_supposed(args):
            with connect(self.app) as workers:
                return workers.hosts_where(args.where)
        # The engine is slow to import, and a question to a worker does not need it.
        from scheduler_worker.cmd.manage import fleet_changes, snapshots
        from scheduler_worker.cmd.manage.stand_in import StandIn

        conf = snapshots.planning_conf(self.app)
        fleet = fleet_changes.apply(snapshots.fleet_from(self.app, args.fleet, conf), args, conf)
        return StandIn.of(conf, fleet).hosts_where(args.where)

    def summary(self, rows: Sequence[Row]) -> Iterator[str]:
        states = Counter(row["state"] for row in rows)
        by_state = ", ".join(f"{states[each]:,} {each}" for each in HOST_STATES if states[each])
        hosts = counted(len({row["host"] for row in rows}), "host")
        has_more_nodes = len({row["host"] for row in rows}) < len(rows)
        listed = f"{len(rows):,} nodes of {hosts}" if has_more_nodes else hosts
        yield f"{listed}: {by_state}." if rows else "No hosts."
        shares = []
        up = [row for row in rows if row["state"] == "up"]
        for resource, noun in zip(_PREFIXES, ("vCPUs", "RAM", "disk"), strict=True):
            used, limit = used_and_limit(up, resource)
            shares += [f"{used / limit:.0%} of the {noun}"] if limit else []
        if shares:
            yield f"In use on those that are up: {', '.join(shares)}."


def used_and_limit(nodes: Sequence[Row], resource: str) -> tuple[float, float]:
    """Adds up the nodes that have a limit on the resource. A pool that they share counts once.

    `totals_of` does this for a cache, but a listing from a worker has only these rows.
    """
    amounts = [x for node in nodes if (x := node["resources"].get(resource)) and x["limit"]]
    used, limit = (sum(each[key] for each in amounts) for key in ("used", "limit"))
    pools = (x for node in nodes for x in node.get("shared_pools", ()) if x["resource"] == resource)
    seen = set()
    for pool in sorted(pools, key=lambda each: -each.get("read_at", 0)):
        if pool["uuid"] in seen:
            used, limit = used - (pool["size"] - pool["free"]), limit - pool["size"]
        seen.add(pool["uuid"])
    return used, limit


def is_overfull(node: Row) -> bool:
    """Whether the node is up, and has more of some resource in use than its ratio allows."""
    amounts = node["resources"].values()
    return node["state"] == "up" and any(x["limit"] and x["used"] > x["limit"] for x in amounts)


def _row(node: dict[str, Any]) -> Row:
    row = node | {
        "other_nodename": other_nodename(node["host"], node["nodename"]),
        "rack": ",".join(node["racks"]) or None,
        "held": node["held_resources"],
        "hot": node["is_hot"],
        "overfull": is_overfull(node),
    }
    for resource, prefix in _PREFIXES.items():
        used, limit = (node["resources"][resource][each] for each in ("used", "limit"))
        row[f"{prefix}_used"] = round(used)
        row[f"{prefix}_limit"] = None if limit is None else round(limit)
        row[f"{prefix}_used_percent"] = round(100 * used / limit, 1) if limit else None
    return row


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
        del node["host_type_record"], node["held_resources"]
        # These come last, as a script may read the others by their position.
        node |= {name: node.pop(name) for name in ("racks", "why_not_up", "is_hot")}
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
            pieces = export_text(workers)
        with progress.hidden():
            print(*pieces, sep="", file=self.app.stdout, flush=True)


def export_text(workers: Workers) -> list[str]:
    """Returns one worker's whole cache at one moment, as the pieces of one JSON object in ASCII.

    Each part is encoded as it arrives, since it takes several times more memory until then.
    """
    first, items = dict[str, Any](), defaultdict[str, list[str]](list)
    for part in workers.export_parts():
        first = first or part
        for key, rows in part.items():
            if rows and isinstance(rows, list):
                items[key] += [", ", json.dumps(rows)[1:-1]]
    pieces = []
    for key, value in first.items():
        text = ["[", *items[key][1:], "]"] if isinstance(value, list) else [json.dumps(value)]
        pieces += [", ", json.dumps(key), ": ", *text]
    return ["{", *pieces[1:], "}"]
