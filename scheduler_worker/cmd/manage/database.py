"""scheduler-manage db sync"""

import contextlib

from sqlalchemy import make_url

from scheduler_worker.cmd.manage.base import Arguments, Command
from scheduler_worker.conf.worker import ledger_url
from scheduler_worker.history.archive import Archive
from scheduler_worker.ledger import Ledger, LedgerUnavailable
from scheduler_worker.model.errors import ConfigError


class SyncDatabase(Command):
    """Create or update the tables of the ledger and the history. Safe to run again."""

    def take_action(self, parsed_args: Arguments) -> None:
        conf = self.app.load_config()
        try:
            with contextlib.closing(Ledger(ledger_url(conf), conf.ledger.timeout)) as ledger:
                ledger.migrate()
            with contextlib.closing(Archive(ledger_url(conf), conf.ledger.timeout)) as archive:
                archive.migrate()
        except LedgerUnavailable as error:
            raise ConfigError(f"[ledger] connection: {error.for_operators()}") from None
        # Not the whole URL, whose query too may hold a password.
        self.say(f"The ledger in {make_url(ledger_url(conf)).database} is up to date.")
