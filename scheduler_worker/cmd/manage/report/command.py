"""The command `scheduler-manage report`."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

from scheduler_worker.cmd.manage import fleet_flags
from scheduler_worker.cmd.manage.base import Arguments, moment
from scheduler_worker.cmd.manage.flavors import read_flavors
from scheduler_worker.cmd.manage.report import page
from scheduler_worker.cmd.manage.report.attention import findings
from scheduler_worker.cmd.manage.report.live import ask_worker
from scheduler_worker.cmd.manage.report.survey import Survey
from scheduler_worker.cmd.manage.snapshots import SnapshotCommand
from scheduler_worker.cmd.manage.workers import DECISION_SECONDS, connect
from scheduler_worker.model.text import counted

_DAY = 86_400


class Report(SnapshotCommand):
    """Write the state of the cloud as one web page, which needs no server and no network."""

    # The page must be written even if no bridge answers, as that is one thing that it tells.
    waits_for_nova = False

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--html", metavar="FILE", type=page.path_for, required=True, help="The page to write."
        )
        parser.add_argument(
            "--flavors",
            metavar="FILE",
            help="The flavors whose room to count, as for `capacity`. By default, those of "
            "`[capacity] flavors_file`, or else the commonest sizes that the hosts run.",
        )
        parser.add_argument(
            "--since",
            metavar="TIME",
            type=lambda text: moment(text, -1),
            help="Show the refusals since then, as 2030-01-31T12:00 or 7d (24h).",
        )

    def take_action(self, parsed_args: Arguments) -> None:
        args, live = parsed_args, None
        flavors_file = args.flavors or self.conf.capacity.flavors_file
        flavors = read_flavors(flavors_file) if flavors_file else None
        snapshot = self.snapshot(args)
        if not args.fleet:
            with connect(self.app, DECISION_SECONDS, conf=self.conf) as workers:
                live = ask_worker(workers, args.since or time.time() - _DAY)
        survey = Survey(self.conf, snapshot, flavors, live)
        source = Path(args.fleet).name if args.fleet else ""
        what_if = _what_if(args)
        page.write(args.html, survey, page.Origin(source, what_if, fleet_flags.as_typed(args)))
        pressing = [each for each in findings(survey) if each.level != "note"]
        self.say(
            *filter(None, [what_if]),
            *(each.headline for each in pressing),
            f"Wrote {args.html}: {counted(survey.host_count, 'host')}, and "
            f"{counted(len(pressing), 'thing')} to look into.",
        )


def _what_if(args: Arguments) -> str:
    changes = ", ".join(_suppositions(args))
    return changes and f"This is a what-if: the cloud {changes}."


def _suppositions(args: Arguments) -> Iterator[str]:
    place = "".join(f" in {key} {value}" for key, value in args.into)
    for count, name in zip(args.add_hosts, args.like, strict=True):
        yield f"with {counted(count, 'more host')} like {name}{place}"
    yield from (f"without {each}" for each in args.without)
    yield from (f"with a {resource} ratio of {ratio:g}" for resource, ratio in args.ratio)
