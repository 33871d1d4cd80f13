"""The commands `scheduler-manage group list` and `group show`."""

import argparse
from collections.abc import Iterator, Sequence

from scheduler_worker.cmd.manage.base import Arguments, Row, Showing
from scheduler_worker.cmd.manage.listing import (
    Column,
    FilteredListing,
)
from scheduler_worker.cmd.manage.snapshots import SnapshotCommand, mover_for
from scheduler_worker.engine.filters.breaches import Standing
from scheduler_worker.engine.filters.server_groups import by_aggregate
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.text import counted, some_of
from scheduler_worker.planning.moves import facts
from scheduler_worker.planning.moves.groups import Groups
from scheduler_worker.planning.moves.restrictions import Restrictions


class ListGroups(SnapshotCommand, FilteredListing):
    """List the server groups, and whether each one's policy is kept."""

    columns = ("id", "policy", "scope", "members", "domains", "is_kept")
    table = (*map(Column, columns[:4]), Column("is_kept", "kept"), Column("domains"))

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--broken", action="store_true", help="Only broken policies.")

    def rows(self, args: Arguments) -> Iterator[Row]:
        mover = mover_for(self.conf, self.snapshot(args), Restrictions(where=args.where))
        groups, chosen = Groups(mover, by_aggregate(self.conf)), set(mover.nodes_in_scope)
        self.report_unknowns(facts.unknown_instances(mover, mover.fleet.nodes))
        self.report_unknowns(groups.unknown_policies(groups.by_id))
        for each in groups:
            is_chosen = not args.where or any(map(chosen.intersection, each.members.values()))
            if is_chosen and (each.is_broken or not args.broken):
                yield _summary(each) | {"members": len(each.members)}

    def summary(self, rows: Sequence[Row]) -> Iterator[str]:
        broken = [row["id"] for row in rows if row["is_kept"] is False]
        if broken:
            yield f"{counted(len(rows), 'group')}. Broken: {some_of(broken)}. See `plan repair`."
        else:
            yield f"{counted(len(rows), 'group')}. None is known to be broken."


class ShowGroup(SnapshotCommand, Showing):
    """Show a server group's members, their domains, and whether its policy is kept."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("id", help="The group's id.")

    def fields(self, args: Arguments) -> Row:
        mover = mover_for(self.conf, self.snapshot(args))
        groups = Groups(mover, by_aggregate(self.conf))
        self.report_unknowns(facts.unknown_instances(mover, mover.fleet.nodes))
        if args.id not in groups.by_id:
            raise InvalidRequest(f"No instance is known to be in group {args.id!r}.")
        self.report_unknowns(groups.unknown_policies([args.id]))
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
