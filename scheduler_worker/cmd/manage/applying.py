"""scheduler-manage plan apply"""

import argparse
import importlib.util
import os
import sys
from typing import Any

from scheduler_worker.cmd.manage.base import Arguments, Command
from scheduler_worker.cmd.manage.inputs.tables import Vocabulary, read_entries
from scheduler_worker.cmd.manage.plans import describe, whole_number
from scheduler_worker.model.errors import ConfigError, InvalidRequest
from scheduler_worker.planning.plan import Plan
from scheduler_worker.wire.objects import parse

_VOCABULARY = Vocabulary(Plan.__struct_fields__, {}, {}, key="moves")
_HAS_KEYSTONEAUTH = importlib.util.find_spec("keystoneauth1") is not None


class Apply(Command):
    """Carry out a plan through Nova's API, or go on with it. Needs the `openstack` extra."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("file", help="A plan, as `-f json` prints it.")
        parser.add_argument("--yes", action="store_true", help="Do not ask first.")
        parser.add_argument(
            "--parallel", metavar="N", type=whole_number, default=8, help="Most moves at once (8)."
        )
        for name in "region-name", "interface", "endpoint-override":
            variable = f"OS_{name.upper().replace('-', '_')}"
            parser.add_argument(
                f"--os-{name}", default=os.environ.get(variable), help=f"Defaults to ${variable}."
            )
        if _HAS_KEYSTONEAUTH:
            from keystoneauth1 import loading

            arguments = self.app.arguments if self.app else []  # Sphinx gives it no app
            loading.register_auth_argparse_arguments(parser, arguments, "password")
            loading.register_session_argparse_arguments(parser)

    def take_action(self, parsed_args: Arguments) -> None:
        plan, nova = _read_plan(parsed_args.file), self._nova(parsed_args)
        from scheduler_worker.openstack.migrations import Migrations

        self.say(*describe(plan))
        if plan.drain:
            self.say(f"First, these are disabled: {', '.join(plan.drain)}")
        if not (parsed_args.yes or self._is_agreed()):
            raise InvalidRequest("Nothing was done. To go ahead with no question, give --yes.")
        work = Migrations(nova, plan, max(parsed_args.parallel, 1), self.say)
        try:
            work.run()
        finally:
            summary = f"{len(work.done)} of {len(plan.moves)} moves are done"
            if len(work.done) < len(plan.moves):
                self.exit_status = 1
                summary += f", {len(work.failed)} failed and {len(work.under_way)} under way"
                summary += ". Run this again to go on"
            self.say(f"{summary}.")

    def _is_agreed(self) -> bool:
        print("Go ahead? [y/N] ", end="", file=self.app.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    def _nova(self, args: Arguments) -> Any:
        if not _HAS_KEYSTONEAUTH:
            raise ConfigError("plan apply needs scheduler-worker[openstack] installed")
        from keystoneauth1 import adapter, exceptions, loading

        try:
            auth = loading.load_auth_from_argparse_arguments(args)
        except exceptions.MissingRequiredOptions as error:
            raise ConfigError(f"{error}. Source an openrc file, or give the --os- flags.") from None
        timeout = self.app.options.timeout or args.timeout
        return adapter.Adapter(
            loading.load_session_from_argparse_arguments(args, auth=auth, timeout=timeout),
            service_type="compute",
            interface=args.os_interface or "public",
            region_name=args.os_region_name,
            endpoint_override=args.os_endpoint_override,
        )


def _read_plan(path: str) -> Plan:
    try:
        entries = read_entries(path, _VOCABULARY)
    except InvalidRequest as fault:
        raise InvalidRequest(f"{fault}. Only a plan made with `-f json` can be applied.") from None
    if len(entries) != 1:
        raise InvalidRequest(f"{path}: is not one plan, as `-f json` prints it")
    with entries[0].blamed():
        return parse(entries[0].fields, Plan, "")
