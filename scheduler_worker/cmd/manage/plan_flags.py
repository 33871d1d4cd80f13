"""The flags that say which hosts a goal is about, and what its moves may not do."""

import argparse
import logging
import math
from collections.abc import Sequence

from scheduler_worker.cmd.manage import names
from scheduler_worker.cmd.manage.base import Arguments, counting_number, whole_number
from scheduler_worker.cmd.manage.credentials import Credentials
from scheduler_worker.cmd.manage.fleet_changes import nodes_of_host
from scheduler_worker.cmd.manage.listing import add_where
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.planning.moves.restrictions import Restrictions
from scheduler_worker.plugin import HostState
from scheduler_worker.state.snapshot import Snapshot

LOG = logging.getLogger(__name__)


def add_restrictions(parser: argparse.ArgumentParser, with_max_moves: bool = True) -> None:
    add_where(
        parser, "The hosts with this label or aggregate metadata. If repeated, with all of them."
    )
    parser.add_argument(
        "--cross-zones",
        action="store_true",
        help="Let an instance that asked for no availability zone leave the one that it is in.",
    )
    parser.add_argument(
        "--max-fill",
        metavar="PERCENT",
        type=_share,
        default=1.0,
        help="No move takes a target's CPUs or RAM beyond this share of its limit (100).",
    )
    parser.add_argument(
        "--exclude-project",
        metavar="PROJECT",
        action="append",
        default=[],
        help="This project's instances stay where they are. May be repeated.",
    )
    parser.set_defaults(max_moves=math.inf)
    if with_max_moves:
        parser.add_argument(
            "--max-moves",
            metavar="N",
            type=whole_number,
            help="The most moves that the plan may have.",
        )


def restrictions_of(args: Arguments, snapshot: Snapshot, credentials: Credentials) -> Restrictions:
    excluded = frozenset(project_ids(args.exclude_project, snapshot, credentials))
    return Restrictions(args.max_moves, args.cross_zones, args.where, args.max_fill, excluded)


def project_ids(given: Sequence[str], snapshot: Snapshot, credentials: Credentials) -> list[str]:
    """Returns the ids of projects that were given by name or id, and warns of any that is idle."""
    if not given:
        return []
    reports = [node.report for node in snapshot.nodes]
    instances = (each for report in reports for each in (report.instances or {}).values())
    in_use = {
        each.project_id or (each.shape and each.shape.spec and each.shape.spec.project_id)
        for each in instances
    }
    is_behind_nova = any(report.facts.nova_service_version for report in reports)
    ids = [
        each if each in in_use else names.project_id(each, credentials, lambda: is_behind_nova)
        for each in given
    ]
    for name, id in zip(given, ids, strict=True):
        if id not in in_use:
            LOG.warning("No host lists an instance of the project %r.", name)
    return list(filter(None, ids))


def add_hosts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("hosts", metavar="HOST", nargs="*", help="A host, or one of its nodes.")


def nodes_named(mover: Mover, args: Arguments, verb: str) -> list[HostState]:
    """Returns the nodes that were named as HOST, and those of --where."""
    if not (args.hosts or args.where):
        raise InvalidRequest(f"Name the hosts to {verb}, or give --where KEY=VALUE.")
    in_scope = mover.nodes_in_scope if args.where else ()
    return list(dict.fromkeys([*nodes_of_hosts(mover, args.hosts), *in_scope]))


def nodes_of_hosts(mover: Mover, hosts: Sequence[str]) -> list[HostState]:
    return [node for name in hosts for node in nodes_of_host(mover.fleet, name)]


def add_rounds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--by", metavar="KEY", help="A round's hosts all have the same value of this, such as rack."
    )
    parser.add_argument(
        "--at-once",
        metavar="N",
        type=counting_number,
        help="The most hosts in a round: by default one or, with --by, a whole domain.",
    )


def _share(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    # Below 1, a share such as 0.8 was surely meant.
    if not 1 <= percent <= 100:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage from 1 to 100")
    return percent / 100
