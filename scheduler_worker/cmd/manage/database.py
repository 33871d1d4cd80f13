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
    """Create or update the ledger's and the history's tables, and check them. Safe to run again."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--compact",
            action="store_true",
            help="On a database server, also give the unused space of the history's tables back "
            "to the disk. It locks them meanwhile, and on Galera the whole cluster.",
        )
        parser.add_argument(
            "--discard-unreadable",
            action="store_true",
            help="Print and delete each record of the ledger that workers cannot read. Whatever "
            "room it kept is given to others.",
        )

    def take_action(self, parsed_args: Arguments) -> None:
        conf = self.app.load_config()
        try:
            with contextlib.closing(Ledger(ledger_url(conf), conf.ledger.timeout)) as ledger:
                ledger.migrate()
                self._check_records(ledger, parsed_args.discard_unreadable)
            timeout = _COMPACT_SECONDS if parsed_args.compact else conf.ledger.timeout
            with contextlib.closing(Archive(ledger_url(conf), timeout)) as archive:
                archive.migrate()
                if parsed_args.compact:
                    archive.compact()
        except LedgerUnavailable as error:
            raise ConfigError(f"[ledger] connection: {error.for_operators()}") from None
        if not self.exit_status:
            # The rest of the URL is left out, as even its query may hold a password.
            self.say(f"The ledger in {make_url(ledger_url(conf)).database} is up to date.")

    def _check_records(self, ledger: Ledger, discard: bool) -> None:
        damaged = ledger.discard_damaged() if discard else ledger.find_damaged()
        for row in damaged:
            self.say(f"{'Discarded' if discard else 'Cannot read'} {row.fault}", f"  {row.body}")
        if damaged and not discard:
            self.say(
                "Workers place nothing while the ledger has such a record. Restore a backup, or "
                "run this again with --discard-unreadable, which gives up whatever room it kept."
            )
            self.exit_status = 1
