"""What the commands that move servers share: their flags, the question, and the verdict."""

import argparse
import functools
import math
import sys
from typing import TYPE_CHECKING

from oslo_config import cfg

from scheduler_worker.cmd.manage.base import Arguments, Command, whole_number
from scheduler_worker.cmd.manage.plan_text import describe_plan
from scheduler_worker.cmd.manage.turn import Turn
from scheduler_worker.model import progress
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import MAX_MOVES_AT_ONCE
from scheduler_worker.openstack.compute.retry import Retrier
from scheduler_worker.planning.moves.plan import Plan

# The executor needs openstacksdk, which is optional and slow to import. So it is imported only
# after `cloud` has checked that it is installed.
if TYPE_CHECKING:
    from scheduler_worker.openstack.compute.api import CloudApi
    from scheduler_worker.openstack.compute.executor import Executor, Outcome

_ENABLE = "openstack compute service set --enable HOST nova-compute"


class MovesServers(Command):
    """A command that can move servers through Nova's API."""

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        flags = parser.add_argument_group("moving servers")
        flags.add_argument("--yes", action="store_true", help="Do not ask first.")
        flags.add_argument(
            "--parallel", metavar="N", type=whole_number, default=8, help="Most moves at once (8)."
        )
        flags.add_argument(
            "--move-timeout",
            metavar="SECONDS",
            type=whole_number,
            default=3600,
            help="How long to wait for one move, before going on without it (3600).",
        )
        parser.set_defaults(fenced=False)
        return parser

    @functools.cached_property
    def cloud(self) -> "CloudApi":
        return self.app.credentials.cloud()

    @functools.cached_property
    def retry(self) -> Retrier:
        return Retrier(self.say)

    def check(self, plan: Plan, args: Arguments) -> None:
        """Raises InvalidRequest if the plan must not be carried out in this cloud."""
        cloud = self.cloud
        from scheduler_worker.openstack.compute.executor import check

        check(cloud, plan, self.retry, args.fenced)

    def show_and_ask(self, plan: Plan, args: Arguments) -> None:
        self.check(plan, args)
        self.say(*describe_plan(plan))
        if plan.drain:
            hosts = ", ".join(plan.drain)
            self.say(f"These hosts will be disabled first, if they are not already: {hosts}")
        if not args.yes:
            self.ask()

    def ask(self) -> None:
        with progress.hidden():
            print("Go ahead? [y/N] ", end="", file=self.app.stderr, flush=True)
            answer = sys.stdin.readline()
        if answer.strip().lower() not in ("y", "yes"):
            raise InvalidRequest("Nothing was done. To go ahead with no question, give --yes.")

    def executor(self, conf: cfg.ConfigOpts, turn: Turn, args: Arguments) -> "Executor":
        cloud = self.cloud
        from scheduler_worker.openstack.compute.executor import Executor
        from scheduler_worker.openstack.compute.waves import Limits

        at_once = min(max(args.parallel, 1), MAX_MOVES_AT_ONCE)
        limits = Limits(at_once, conf.max_concurrent_live_migrations or math.inf, args.move_timeout)
        return Executor(cloud, turn, limits, self.retry, self.say, args.fenced)

    def report(self, plan: Plan, outcome: "Outcome") -> None:
        """Says whether the plan's goal is true, and sets the exit status."""
        hosts = ", ".join(plan.hosts_to_empty)
        if outcome.shortfalls:
            verb = "DRAINED" if plan.drain else "EVACUATED"
            heading = f"NOT {verb}: {hosts}" if hosts else "The plan's goal is NOT reached."
            self.say(heading, *(f"  {each.sentence}" for each in outcome.shortfalls))
            if plan.drain:
                self.say(f"To give the drain up, enable each host: `{_ENABLE}`")
        elif hosts:
            self.say(f"Nova lists no server on {hosts}.")
        self.exit_status = int(bool(outcome.shortfalls) or not outcome.is_safe)


def add_fenced(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fenced",
        action="store_true",
        help="Your word that the hosts to evacuate are off. Without it they must be forced down.",
    )
