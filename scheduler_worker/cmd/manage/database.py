"""scheduler-manage db sync"""

import argparse
import contextlib

from sqlalchemy import make_url

from scheduler_worker.cmd.manage.base import Arguments, Command
from scheduler_worker.conf.worker import ledger_url
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.storage.history.archive import Archive
from scheduler_worker.storage.ledger import Ledger, LedgerUnavailable

# Writing the history's tables anew takes far longer than any call may wait.
_COMPACT_SECONDS = 3600


class SyncDatabase(Command):
    """Create or update the tables of the ledger and the history. Safe to run again."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--compact",
            action="store_true",
            help="On a database server, also give the unused space of the history's tables back "
            "to the disk. It locks them meanwhile, and on Galera the whole cluster.",
        )

    def take_action(self, parsed_args: Arguments) -> None:
        conf = self.app.load_config()
        try:
            with contextlib.closing(Ledger(ledger_url(conf), conf.ledger.timeout)) as ledger:
                ledger.migrate()
            timeout = _COMPACT_SECONDS if parsed_args.compact else conf.ledger.timeout
            with contextlib.closing(Archive(ledger_url(conf), timeout)) as archive:
                archive.migrate()
                if parsed_args.compact:
                    archive.compact()
        except LedgerUnavailable as error:
            raise ConfigError(f"[ledger] connection: {error.for_operators()}") from None
        # Not the whole URL, whose query too may hold a password.
        self.say(f"The ledger in {make_url(ledger_url(conf)).database} is up to date.")
