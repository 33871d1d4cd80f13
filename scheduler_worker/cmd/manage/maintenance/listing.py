"""The commands `scheduler-manage maintenance list`, `show` and `delete`."""

import argparse
from collections.abc import Iterator, Sequence
from typing import get_args

from scheduler_worker.cmd.manage.base import Arguments, Command, Narrated, Row
from scheduler_worker.cmd.manage.listing import (
    FilteredListing,
    add_where,
    host_test,
    rows_where,
    split,
)
from scheduler_worker.cmd.manage.tables import columns
from scheduler_worker.cmd.manage.workers import connect
from scheduler_worker.model.maintenance import HostStage
from scheduler_worker.model.text import counted, some_of

_FIELDS = ("host", "state", "reason")
# A run has disabled the hosts that are in these states.
OUT_OF_SERVICE = ("emptying", "running", "failed")


class OfOneRun(Command):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("name", help="The run's name.")


class ListRuns(FilteredListing):
    """List the maintenance runs, with their hosts by state and any command that is at work."""

    columns = ("name", "where", "hosts", *get_args(HostStage), "command")

    def rows(self, args: Arguments) -> Iterator[Row]:
        with connect(self.app) as workers:
            is_chosen = host_test(workers, args.where)
            for run in workers.list_maintenance():
                hosts = workers.show_maintenance(run["name"]) if args.where else ()
                if is_chosen(each["host"] for each in hosts):
                    yield run

    def summary(self, rows: Sequence[Row]) -> list[str]:
        if not rows:
            return ["No maintenance runs."]
        unfinished = [row["name"] for row in rows if row["done"] < row["hosts"]]
        state = f"Not finished: {some_of(unfinished)}." if unfinished else "All are finished."
        return [f"{counted(len(rows), 'run')}. {state}"]


class ShowRun(OfOneRun, Narrated):
    """Show the state of each host of a maintenance run."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        super().add_arguments(parser)
        add_where(parser, "Only the hosts in this `state`, or with this label or metadata.")

    def fields(self, args: Arguments) -> Row:
        on_fields, on_hosts = split(args.where, _FIELDS)
        with connect(self.app) as workers:
            is_chosen = host_test(workers, on_hosts)
            hosts = [x for x in workers.show_maintenance(args.name) if is_chosen([x["host"]])]
        chosen = rows_where(hosts, on_fields, {"state": get_args(HostStage)})
        rows = [{name: x[name] for name in _FIELDS} for x in chosen]
        return {"name": args.name, "hosts": rows}

    def lines(self, args: Arguments) -> Iterator[str]:
        hosts = self.fields(args)["hosts"]
        yield from columns(
            [_FIELDS, *(list(each.values()) for each in hosts)], "<<<", has_heading=True
        )
        yield tally([each["state"] for each in hosts])


class DeleteRun(OfOneRun):
    """Forget a maintenance run. It changes nothing in Nova, so a disabled host stays disabled."""

    def take_action(self, parsed_args: Arguments) -> None:
        with connect(self.app) as workers:
            hosts = workers.show_maintenance(parsed_args.name)
            workers.delete_maintenance(parsed_args.name)
        if left := [each["host"] for each in hosts if each["state"] in OUT_OF_SERVICE]:
            self.say(f"These hosts were not finished, and may still be disabled: {', '.join(left)}")


def tally(states: list[str]) -> str:
    others = [f"{states.count(x)} {x}" for x in get_args(HostStage) if x != "done" and x in states]
    done = f"{states.count('done')} of {len(states)} hosts are done"
    return f"{done}; {', '.join(others)}." if others else f"{done}."
