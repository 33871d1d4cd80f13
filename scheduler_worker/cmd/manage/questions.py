"""The base of `explain` and `capacity`, which ask a worker, or else a fleet as it might be."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from scheduler_worker.cmd.manage import fleet_flags
from scheduler_worker.cmd.manage.base import Arguments
from scheduler_worker.cmd.manage.placing import TakesARequest
from scheduler_worker.cmd.manage.workers import DECISION_SECONDS, Workers, connect

# The engine is slow to import, and a question to a worker does not need it.
if TYPE_CHECKING:
    from scheduler_worker.cmd.manage.stand_in import StandIn


class Question(TakesARequest):
    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        fleet_flags.add_flags(parser)
        return parser

    @contextlib.contextmanager
    def answerer(self, args: Arguments, compares: bool = False) -> Iterator["Workers | StandIn"]:
        """Yields whom to ask. If it `compares`, its counts also say what the changes do."""
        if not fleet_flags.is_supposed(args):
            with connect(self.app, DECISION_SECONDS) as workers:
                yield workers
            return
        from scheduler_worker.cmd.manage import fleet_changes, snapshots
        from scheduler_worker.cmd.manage.stand_in import Comparison, StandIn

        conf = snapshots.planning_conf(self.app)
        fleet = snapshots.fleet_from(self.app, args.fleet, conf)
        if compares and fleet_flags.has_changes(args):
            unchanged = StandIn.of(conf, fleet)
            changed = fleet_changes.apply(fleet, args, conf, as_it_is=unchanged.draft.cache.fleet)
            comparison = Comparison.of(conf, changed)
            comparison.unchanged = unchanged
            yield comparison
        else:
            yield StandIn.of(conf, fleet_changes.apply(fleet, args, conf))
