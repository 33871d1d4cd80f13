"""scheduler-manage hold ..."""

import argparse
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from scheduler_worker.client import InvalidRequest
from scheduler_worker.cmd.manage import names, placing
from scheduler_worker.cmd.manage.base import Arguments, Command, Row, Showing, moment
from scheduler_worker.cmd.manage.inputs.stacks import read_stack
from scheduler_worker.cmd.manage.listing import (
    Column,
    FilteredListing,
    host_test,
    to_the_second,
)
from scheduler_worker.cmd.manage.workers import DECISION_SECONDS, connect
from scheduler_worker.model.holds import NEVER
from scheduler_worker.model.text import counted


def _add_until(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--until",
        metavar="TIME",
        type=_end,
        help="As 2030-01-31T12:00, in UTC unless it has a zone; from now, as 12h or 7d; or never.",
    )


def _end(text: str) -> datetime:
    return datetime.fromtimestamp(NEVER if text.lower() == "never" else moment(text, 1), UTC)


class _OfOneHold(Command):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("name", help="The hold's name, which requests give as the hint `hold`.")


class CreateHold(placing.TakesARequest, _OfOneHold, Showing):
    """Keep room for --count instances of a request, or for a stack: for all of them or none."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--stack", metavar="FILE", help="Members and rules, in YAML or JSON.")
        _add_until(parser)
        parser.add_argument(
            "--open", action="store_true", help="The project's requests need no hint to use it."
        )
        parser.add_argument("--dry-run", action="store_true", help="Show it, and hold nothing.")

    def fields(self, args: Arguments) -> Row:
        wanted: dict[str, Any]
        if not args.stack:
            wanted = dict(placing.request_from(args))
        elif placing.gives_a_request(args) or placing.flagged_fields(args).keys() - {"project_id"}:
            raise InvalidRequest("Give either --stack or a request, not both.")
        else:
            wanted = {"stack": read_stack(args.stack), "project_id": args.project_id}
        with connect(self.app, DECISION_SECONDS) as workers:
            # A request file may name the project too, and a hold for no real one is of no use.
            wanted["project_id"] = names.project_id(
                wanted.get("project_id"), self.app.credentials, workers.is_behind_nova
            )
            hold = workers.create_hold(
                args.name, until=args.until, open=args.open, dry_run=args.dry_run, **wanted
            )
        if args.dry_run:
            print("The hold would fit. It has not been made.", file=self.app.stderr)
        return hold


class SetHold(_OfOneHold, Showing):
    """Change when a hold ends, or how many slots a plain hold has: wholly or not at all."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        _add_until(parser)
        parser.add_argument(
            "--count",
            metavar="N",
            type=int,
            help="How many slots it is to have, taken ones included.",
        )

    def fields(self, args: Arguments) -> Row:
        if args.until is None and args.count is None:
            raise InvalidRequest("Give --until, --count or both.")
        if args.count is not None and args.count < 1:
            raise InvalidRequest("--count must be at least 1. To end the hold, use 'hold delete'.")
        with connect(self.app, DECISION_SECONDS) as workers:
            return workers.set_hold(args.name, until=args.until, count=args.count)


class ListHolds(FilteredListing):
    """List the holds. A slot is short if its node has failed it and no other has room."""

    columns = ("name", "project_id", "open", "until", "free", "taken", "short")
    table = (
        *map(Column, ("name", "free", "taken", "short", "open")),
        Column("until", "until (UTC)", to_the_second),
        Column("project_id", "project"),
    )

    def rows(self, args: Arguments) -> Iterator[Row]:
        with connect(self.app) as workers:
            is_chosen = host_test(workers, args.where)
            for hold in workers.list_holds():
                slots = workers.show_hold(hold["name"])["slots"] if args.where else ()
                if is_chosen(slot["host"] for slot in slots):
                    yield hold

    def summary(self, rows: Sequence[Row]) -> list[str]:
        slots = ", ".join(
            f"{sum(row[x] for row in rows):,} {x}" for x in ("free", "taken", "short")
        )
        return [f"{counted(len(rows), 'hold')}. Slots: {slots}." if rows else "No holds."]


class ShowHold(_OfOneHold, Showing):
    """Show where each slot of a hold is, and which instance has it."""

    def fields(self, args: Arguments) -> Row:
        with connect(self.app) as workers:
            return workers.show_hold(args.name)


class DeleteHold(_OfOneHold):
    """End a hold. Its instances stay, and keep their stack's rules."""

    def take_action(self, parsed_args: Arguments) -> None:
        with connect(self.app) as workers:
            workers.delete_hold(parsed_args.name)
