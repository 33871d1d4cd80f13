"""The command `scheduler-manage survive`."""

import argparse
from collections.abc import Iterator, Sequence

from scheduler_worker.cmd.manage.base import Arguments, Row
from scheduler_worker.cmd.manage.listing import Column, FilteredListing
from scheduler_worker.cmd.manage.snapshots import SnapshotCommand, mover_for, reserve_for
from scheduler_worker.engine.filters.rules import division
from scheduler_worker.engine.filters.where import hint_of_key, metadata_key
from scheduler_worker.model.amounts import all_needed
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.text import counted, some_of
from scheduler_worker.planning.failover.survival import survive, to_rebuild
from scheduler_worker.planning.moves import facts
from scheduler_worker.planning.moves.restrictions import Restrictions
from scheduler_worker.service.configuration import failover_scope
from scheduler_worker.state.topology.domains import RACK_KEY


class Survive(SnapshotCommand, FilteredListing):
    """Find the hosts or domains whose instances would not all find a place if they failed.

    The table has only those. With -f or -c, every domain has a row.
    """

    columns = (
        *("domain", "homeless", "instances", "no_room", "unrebuildable", "reasons"),
        *("running", "lacking", "why"),
    )
    table = (
        Column("domain"),
        Column("running", "runs"),
        Column("homeless"),
        Column("lacking", "room lacking", all_needed),
        Column("why"),
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--scope",
            metavar="KEY",
            help="What fails together, such as rack. By default, `[failover] scope` or else host.",
        )

    def rows(self, args: Arguments) -> Iterator[Row]:
        # When Nova evacuates an instance that asked for no zone, it may choose any zone.
        restrictions = Restrictions(crosses_zones=True, where=args.where)
        mover = mover_for(self.conf, self.snapshot(args), restrictions)
        self._scope = scope = args.scope or failover_scope(self.conf) or "host"
        key = metadata_key(mover.fleet, scope)
        domains = division("" if key == "host" else key)(mover.fleet)
        if not domains.has_any.any():
            given_by = "--scope" if args.scope else "[failover] scope"
            hint = hint_of_key(mover.fleet, scope)
            raise InvalidRequest(f"{given_by}: no host has the metadata key {scope!r}.{hint}")
        placed_by = {metadata_key(mover.fleet, each) for each, _ in args.into}
        self._copies_fail_too = bool(args.like) and key not in {"host", *placed_by}
        self._has_racks = mover.fleet.has_scope(RACK_KEY) and not args.scope
        self._without_key = sorted({x.host for x in mover.nodes_in_scope if not domains.of(x)})
        self._has_stale = "stale" in mover.outages.values()
        down = [node for node, state in mover.outages.items() if state == "down"]
        self._down = sorted({node.host for node in down})
        self._waiting = {uuid for node in down for uuid in to_rebuild(mover, node)}
        claimed = {claim.instance_uuid for claim in mover.draft.cache.claims.open()}
        self._boots = sum(
            all(uuid not in node.listed for node in mover.fleet.locate(uuid)) for uuid in claimed
        )
        self.report_unknowns(facts.unknown_requests(mover, mover.fleet.nodes))
        names = {name for node in mover.nodes_in_scope for name in domains.of(node)}
        for loss in survive(mover, domains, reserve_for(self.conf, mover, key), names):
            self.exit_status |= bool(loss.total)
            unknown = f"at least {loss.unlisted} whose names and sizes are not known"
            yield {
                "domain": loss.domain,
                "homeless": loss.total,
                "instances": sorted(loss.homeless),
                "no_room": sorted(loss.no_room),
                "unrebuildable": sorted(loss.unrebuildable),
                "reasons": loss.homeless | ({"(unlisted)": unknown} if loss.unlisted else {}),
                "running": loss.running,
                "lacking": loss.lacking,
                "why": loss.why(),
                "is_certain": loss.is_certain,
            }

    def is_worth_a_line(self, row: Row) -> bool:
        return bool(row["homeless"])

    def summary(self, rows: Sequence[Row]) -> Iterator[str]:
        scope, every = self._scope, counted(len(rows), self._scope)
        lost = sorted((row for row in rows if row["is_certain"]), key=lambda row: -row["homeless"])
        unsure = [row["domain"] for row in rows if row["homeless"] and not row["is_certain"]]
        if lost:
            worst, names = lost[0], some_of([row["domain"] for row in lost])
            yield f"{len(lost):,} of {every} cannot be lost: {names}."
            yield (
                f"If {scope} {worst['domain']} failed, {worst['homeless']:,} of its "
                f"{counted(worst['running'], 'instance')} could not be built again."
            )
        if lost and self._copies_fail_too:
            yield (
                f"A new host is in the {scope} of its model, and fails with it. To put it in "
                f"another, give --into {scope}=NAME."
            )
        if unsure:
            yield f"For {len(unsure):,} of {every}, too little is known to tell: {some_of(unsure)}."
        if not rows:
            yield f"No {scope} matches."
        elif not (lost or unsure):
            which = f"any one of {every}" if len(rows) > 1 else f"{scope} {rows[0]['domain']}"
            yield f"If {which} failed, all of its instances could be built again elsewhere."
        if self._down:
            yield f"These hosts are down already, and gave no room: {some_of(self._down)}."
        if self._waiting:
            yield (
                f"They have {counted(len(self._waiting), 'instance')} still to evacuate. The loss "
                f"of any other {scope} was tried without leaving room for that."
            )
        if self._without_key:
            yield f"These hosts have no {scope}, and were not tried: {some_of(self._without_key)}."
        if self._boots:
            yield f"That leaves out {counted(self._boots, 'boot')} that no host has reported yet."
        if self._has_stale:
            yield "Stale hosts are taken to run what they last reported, which may have changed."
        if scope == "host" and self._has_racks:
            yield f"To try the loss of whole racks, give --scope {RACK_KEY}."
