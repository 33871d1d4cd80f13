"""The commands `scheduler-manage maintenance list`, `show` and `delete`."""

import argparse
from collections.abc import Iterator
from typing import get_args

from scheduler_worker.cmd.manage.base import Arguments, Command, Listing, Narrated, Row
from scheduler_worker.cmd.manage.narration import columns
from scheduler_worker.cmd.manage.workers import connect
from scheduler_worker.model.maintenance import HostStage

_FIELDS = ("host", "state", "reason")
# A run has disabled the hosts that are in these states.
OUT_OF_SERVICE = ("emptying", "running", "failed")


class OfOneRun(Command):
    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("name", help="The run's name.")


class ListRuns(Listing):
    """List the maintenance runs, with their hosts by state and any command that is at work."""

    columns = ("name", "where", "hosts", *get_args(HostStage), "command")

    def rows(self, args: Arguments) -> Iterator[Row]:
        with connect(self.app) as workers:
            yield from workers.list_maintenance()


class ShowRun(OfOneRun, Narrated):
    """Show the state of each host of a maintenance run."""

    def fields(self, args: Arguments) -> Row:
        with connect(self.app) as workers:
            hosts = workers.show_maintenance(args.name)
        return {"name": args.name, "hosts": [{x: host[x] for x in _FIELDS} for host in hosts]}

    def lines(self, args: Arguments) -> Iterator[str]:
        hosts = self.fields(args)["hosts"]
        yield from columns([_FIELDS, *(list(each.values()) for each in hosts)], "<<<")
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
