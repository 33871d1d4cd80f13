"""scheduler-manage: the operator's command line."""

import argparse
import atexit
import contextlib
import functools
import gc
import importlib.metadata
import io
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any

from cliff.app import App
from cliff.commandmanager import CommandManager
from oslo_config import cfg

from scheduler_worker import conf as config
from scheduler_worker.cmd import garbage
from scheduler_worker.cmd.config_check import log_findings
from scheduler_worker.cmd.manage import plan_goals
from scheduler_worker.cmd.manage.credentials import Credentials
from scheduler_worker.cmd.manage.progress_bars import ProgressBars
from scheduler_worker.model import progress
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.model.text import abridged

# Each command's class is given as "module:Class", and is imported only when it runs, because most
# commands need neither numpy nor SQLAlchemy.
COMMANDS = {
    "aggregate delete": "aggregates:DeleteAggregate",
    "aggregate list": "aggregates:ListAggregates",
    "aggregate set": "aggregates:SetAggregate",
    "capacity": "capacity:Capacity",
    "claim list": "claims:ListClaims",
    "claim release": "claims:ReleaseClaims",
    "config check": "config_check:CheckConfig",
    "db sync": "database:SyncDatabase",
    "demo": "demo:Demo",
    "explain": "explain:Explain",
    "group list": "groups:ListGroups",
    "group show": "groups:ShowGroup",
    "history export": "history:ExportHistory",
    "history list": "history:ListHistory",
    "hold create": "holds:CreateHold",
    "hold delete": "holds:DeleteHold",
    "hold list": "holds:ListHolds",
    "hold set": "holds:SetHold",
    "hold show": "holds:ShowHold",
    "host export": "hosts:ExportHosts",
    "host list": "hosts:ListHosts",
    "host show": "hosts:ShowHost",
    "instance forget": "claims:ForgetInstances",
    "maintenance delete": "maintenance.listing:DeleteRun",
    "maintenance list": "maintenance.listing:ListRuns",
    "maintenance run": "maintenance.run:Run",
    "maintenance show": "maintenance.listing:ShowRun",
    "plan apply": "applying:Apply",
    **plan_goals.commands(),
    "report": "report.command:Report",
    "select": "placing:Select",
    "shadow report": "shadow:ShadowReport",
    "simulate": "simulate:Simulate",
    "status": "status:Status",
    "survive": "survive:Survive",
    "why": "history:Why",
}
# These libraries log every try to connect. They are silenced, as a command that cannot connect
# fails with one clear line of its own.
LIBRARY_LOGGERS = ("kombu", "oslo.messaging", "oslo_messaging", "keystoneauth", "openstack")


def main(argv: Sequence[str] | None = None) -> int:
    # A name may have letters that the locale cannot encode.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # As Python exits it would otherwise collect the whole fleet, only to hand all memory back.
    atexit.register(gc.freeze)
    with garbage.collect_after(garbage.IN_A_COMMAND):
        return Manage().run(list(sys.argv[1:] if argv is None else argv) or ["--help"])


class Manage(App):
    """The cliff application. It reads the global flags, and then runs one of `COMMANDS`."""

    NAME = "scheduler-manage"
    LOG = logging.getLogger(NAME)
    # `run_subcommand` sets this before any command runs.
    credentials: Credentials

    def __init__(self) -> None:
        commands = CommandManager()
        for name, target in COMMANDS.items():
            commands.commands[name] = importlib.metadata.EntryPoint(
                name, f"{__name__}.{target}", group=self.NAME
            )
        version = importlib.metadata.version(config.PROJECT)
        super().__init__("Look into and manage a scheduler.", version, commands, deferred_help=True)

    def build_option_parser(
        self, description: str | None, version: str | None, argparse_kwargs: Any = None
    ) -> argparse.ArgumentParser:
        parser = super().build_option_parser(description, version, {"allow_abbrev": False})
        for flag, metavar, text in (
            ("--config-file", "FILE", "A config file of the workers. Later ones win."),
            ("--config-dir", "DIR", "A directory of such files."),
        ):
            parser.add_argument(
                flag,
                metavar=metavar,
                help=text,
                dest="config_arguments",
                action="append",
                default=[],
                type=functools.partial("{}={}".format, flag),
            )
        parser.add_argument(
            "--timeout",
            metavar="SECONDS",
            type=float,
            help="How long to wait for a worker: by default 10 for a look-up, 120 for a decision.",
        )
        parser.add_argument(
            "--os-cloud",
            metavar="NAME",
            help="A cloud of clouds.yaml, to move servers and to look up names. $OS_CLOUD, an "
            "openrc file and the other --os- flags of the `openstack` command work too.",
        )
        return parser

    def run_subcommand(self, argv: list[str]) -> int:
        cloud = ["--os-cloud", self.options.os_cloud] if self.options.os_cloud else []
        try:
            self.credentials = Credentials([*argv, *cloud], self.options.timeout)
        except ConfigError as error:
            self.LOG.error("%s", error)
            return 1
        with contextlib.ExitStack() as stack:
            if self.options.verbose_level and self.stderr.isatty():
                stack.enter_context(ProgressBars(self.stderr).watching())
            return super().run_subcommand(self.credentials.other_arguments)

    def load_config(self, *checks: Callable[[cfg.ConfigOpts], object]) -> cfg.ConfigOpts:
        """Loads the workers' config, and logs what `config check` would find in it.

        A command that gives `checks` loads the plug-ins, and is left to report findings itself.
        """
        conf = config.load(self.options.config_arguments, *checks)
        if not checks:
            log_findings(conf)
        return conf

    def configure_logging(self) -> None:
        super().configure_logging()
        logging.root.handlers[-1].addFilter(_make_way_for_a_message)
        if not self.options.debug:
            logging.root.setLevel(
                logging.INFO if self.options.verbose_level > 1 else logging.WARNING
            )
            logging.root.handlers[-1].setFormatter(_PrintableFormatter())
            for library in LIBRARY_LOGGERS:
                logging.getLogger(library).setLevel(logging.CRITICAL)

    def interact(self) -> None:
        """Refuses to start cliff's interactive shell."""
        self.parser.error("name a command; --help lists them")


def _make_way_for_a_message(record: logging.LogRecord) -> bool:
    """Takes any progress bars off the terminal. They come back after the message."""
    with progress.hidden():
        return True


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return abridged(record.getMessage())
