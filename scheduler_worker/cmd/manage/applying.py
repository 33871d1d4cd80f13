"""The command `scheduler-manage plan apply`."""

import argparse
import contextlib
import logging
from collections.abc import Iterator

from oslo_config import cfg

from scheduler_worker.cmd.manage.base import Arguments
from scheduler_worker.cmd.manage.inputs.tables import Vocabulary, read_entries
from scheduler_worker.cmd.manage.moving import MovesServers, add_fenced
from scheduler_worker.cmd.manage.turn import Turn, taking_turn
from scheduler_worker.cmd.manage.workers import connect, names_a_broker
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.parsing import parse
from scheduler_worker.planning.moves.plan import Plan

LOG = logging.getLogger(__name__)

_VOCABULARY = Vocabulary(Plan.__struct_fields__, {}, {}, key="moves")


class Apply(MovesServers):
    """Carry out a saved plan through Nova, or go on with it. Exits 0 only if its goal is true.

    It needs an administrator's credentials: --os-cloud, an openrc file, or the other --os- flags
    of the `openstack` command.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("file", help="A plan, as `-f json` prints it.")
        add_fenced(parser)

    def take_action(self, parsed_args: Arguments) -> None:
        plan, conf = _read_plan(parsed_args.file), self.app.load_config()
        self.show_and_ask(plan, parsed_args)
        with self._turn(conf) as turn:
            self.report(plan, self.executor(conf, turn, parsed_args).carry_out(plan))

    @contextlib.contextmanager
    def _turn(self, conf: cfg.ConfigOpts) -> Iterator[Turn]:
        if not names_a_broker(conf):
            LOG.warning(
                "Without the workers' --config-file, this cannot tell whether another command is "
                "moving servers."
            )
            yield Turn(None)
            return
        with (
            connect(self.app, conf=conf) as workers,
            taking_turn(workers, "plan apply", self.say) as turn,
        ):
            yield turn


def _read_plan(path: str) -> Plan:
    try:
        entries = read_entries(path, _VOCABULARY)
    except InvalidRequest as fault:
        raise InvalidRequest(f"{fault}. Save a plan with `-f json` or `-f yaml`.") from None
    if len(entries) != 1:
        raise InvalidRequest(f"{path}: is not one plan, as `-f json` prints it")
    if "rounds" in entries[0].fields:
        raise InvalidRequest(f"{path}: is a roll, which `maintenance run` plans and carries out")
    with entries[0].locating_errors():
        return parse(entries[0].fields, Plan, "")
