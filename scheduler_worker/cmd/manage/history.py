"""The commands `scheduler-manage why`, `history list` and `history export`."""

import argparse
import contextlib
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from scheduler_worker.cmd.manage import Manage, names
from scheduler_worker.cmd.manage.base import Arguments, Command, Narrated, Row, moment
from scheduler_worker.cmd.manage.decisions import HOW_TO_NAME, Found, decisions_on
from scheduler_worker.cmd.manage.listing import (
    Choices,
    Column,
    Conditions,
    FilteredListing,
    host_test,
    to_the_second,
)
from scheduler_worker.cmd.manage.narration import narrate_decision
from scheduler_worker.cmd.manage.workers import DECISION_SECONDS, connect
from scheduler_worker.model import progress
from scheduler_worker.model.text import counted, some_of

LOG = logging.getLogger(__name__)

_OUTCOMES = "placed", "refused", "failed"
_WHY_NONE = (
    "Perhaps another scheduler made it, or it is older than `[history]` allows. "
    "A malformed request leaves none."
)


def add_since(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--since",
        metavar="TIME",
        type=lambda text: moment(text, -1),
        help="As 2030-01-31T12:00, in UTC unless it has a zone; or an age, as 90m, 12h or 7d.",
    )


def _add_filters(parser: argparse.ArgumentParser) -> None:
    add_since(parser)
    parser.add_argument("--project", help="Only this project's requests. A name needs credentials.")
    parser.add_argument("--outcome", choices=_OUTCOMES, help="Only these.")


def _decisions(
    app: Manage, args: Arguments, detail: bool, where: Conditions
) -> Iterator[dict[str, Any]]:
    with connect(app, DECISION_SECONDS) as workers:
        project = names.project_id(args.project, app.credentials, workers.is_behind_nova)
        is_chosen = host_test(workers, where)
        query = {"since": args.since, "project": project, "outcome": args.outcome, "detail": detail}
        yield from (x for x in workers.list_decisions(**query) if is_chosen(x["selected"]))


class Why(Narrated):
    """Show each decision on an instance or a request as it was taken. Exits 1 if none is known."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "id",
            metavar="ID",
            help=f"Give {HOW_TO_NAME}.",
        )

    def fields(self, args: Arguments) -> Row:
        return {"decisions": self._look_up(args).decisions}

    def lines(self, args: Arguments) -> list[str]:
        asked, decisions = self._look_up(args)
        return [line for each in decisions for line in ("", *narrate_decision(each, asked))][1:]

    def _look_up(self, args: Arguments) -> Found:
        found = decisions_on(self.app, args.id)
        if not found.decisions:
            advice = f"Give {HOW_TO_NAME}." if names.may_be_a_server_name(found.id) else _WHY_NONE
            LOG.error("No decision on %s is known. %s", args.id, advice)
            self.exit_status = 1
        return found


class ListHistory(FilteredListing):
    """List the decisions of all workers, oldest first."""

    columns = (
        "time",
        "outcome",
        "request_id",
        "project_id",
        "instance_uuids",
        "selected",
        "reason",
    )
    table = (
        Column("time", "time (UTC)", to_the_second),
        Column("outcome"),
        Column("instance_uuids", "instance", lambda uuids: some_of(uuids, 1)),
        Column("result"),
    )
    choices: ClassVar[Choices] = {"outcome": _OUTCOMES}

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        _add_filters(parser)

    def rows(self, args: Arguments) -> Iterator[Row]:
        for each in _decisions(self.app, args, detail=False, where=args.where):
            yield each | {"result": each["reason"] or each["selected"]}

    def summary(self, rows: Sequence[Row]) -> list[str]:
        outcomes = Counter(row["outcome"] for row in rows).most_common()
        tally = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes)
        return [f"{counted(len(rows), 'decision')}: {tally}." if rows else "No decisions."]


class ExportHistory(Command):
    """Print the requests that were placed or refused, as JSON Lines for `simulate`."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        _add_filters(parser)

    def take_action(self, parsed_args: Arguments) -> None:
        fields = (
            "time",
            "outcome",
            "selected",
            "open_claims",
            "request_id",
            "instance_uuids",
            "spec",
        )
        out = self.app.stdout
        with progress.hidden() if out.isatty() else contextlib.nullcontext():
            for decision in _decisions(self.app, parsed_args, detail=True, where=[]):
                # A request that failed took no room, but a replay would place it.
                if decision["outcome"] != "failed" or parsed_args.outcome:
                    print(json.dumps({name: decision[name] for name in fields}), file=out)
