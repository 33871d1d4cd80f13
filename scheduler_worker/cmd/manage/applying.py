"""The command `scheduler-manage plan apply`."""

import argparse
import sys
from typing import TYPE_CHECKING

from scheduler_worker.cmd.manage.base import Arguments, Command, whole_number
from scheduler_worker.cmd.manage.inputs.tables import Vocabulary, read_entries
from scheduler_worker.cmd.manage.plans import describe_plan
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.parsing import parse
from scheduler_worker.planning.moves.plan import Plan

if TYPE_CHECKING:
    from scheduler_worker.openstack.compute.executor import Executor

_VOCABULARY = Vocabulary(Plan.__struct_fields__, {}, {}, key="moves")


class Apply(Command):
    """Carry out a plan through Nova's API, or go on with it. Exits 0 only if its goal is true.

    It needs an administrator's credentials: --os-cloud, an openrc file, or the other --os- flags
    of the `openstack` command.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("file", help="A plan, as `-f json` prints it.")
        parser.add_argument("--yes", action="store_true", help="Do not ask first.")
        parser.add_argument(
            "--parallel", metavar="N", type=whole_number, default=8, help="Most moves at once (8)."
        )
        parser.add_argument(
            "--move-timeout",
            metavar="SECONDS",
            type=whole_number,
            default=3600,
            help="How long to wait for one move, before going on without it (3600).",
        )

    def take_action(self, parsed_args: Arguments) -> None:
        plan, cloud = _read_plan(parsed_args.file), self.app.credentials.cloud()
        # This needs openstacksdk, which is optional. `cloud()` has checked that it is installed.
        from scheduler_worker.openstack.compute.executor import Executor, Limits

        limits = Limits(max(parsed_args.parallel, 1), parsed_args.move_timeout)
        executor = Executor(cloud, plan, limits, self.say)
        executor.check()
        self.say(*describe_plan(plan))
        if plan.drain:
            self.say(f"These hosts will be disabled first: {', '.join(plan.drain)}")
        if not (parsed_args.yes or self._confirm()):
            raise InvalidRequest("Nothing was done. To go ahead with no question, give --yes.")
        try:
            executor.run()
        finally:
            self.say(executor.summary())
        self._report_result(executor, plan)

    def _report_result(self, executor: "Executor", plan: Plan) -> None:
        hosts = ", ".join(plan.drain)
        if left := executor.whats_left():
            heading = f"NOT DRAINED: {hosts}" if hosts else "The plan's goal is NOT reached."
            self.say(heading, *(f"  {sentence}" for sentence in left))
        elif hosts:
            self.say(f"Nova lists no server on {hosts}.")
        self.exit_status = int(bool(left) or not executor.is_complete)

    def _confirm(self) -> bool:
        print("Go ahead? [y/N] ", end="", file=self.app.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")


def _read_plan(path: str) -> Plan:
    try:
        entries = read_entries(path, _VOCABULARY)
    except InvalidRequest as fault:
        raise InvalidRequest(f"{fault}. Save a plan with `-f json` or `-f yaml`.") from None
    if len(entries) != 1:
        raise InvalidRequest(f"{path}: is not one plan, as `-f json` prints it")
    with entries[0].locating_errors():
        return parse(entries[0].fields, Plan, "")
