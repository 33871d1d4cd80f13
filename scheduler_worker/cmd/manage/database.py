"""scheduler-manage db sync"""

import contextlib

from scheduler_worker.cmd.manage.base import Arguments, Command
from scheduler_worker.conf.worker import ledger_url
from scheduler_worker.ledger import Ledger, LedgerUnavailable
from scheduler_worker.model.errors import ConfigError


class SyncDatabase(Command):
    """Create the ledger's tables, or bring them up to date. Safe to run again."""

    def take_action(self, parsed_args: Arguments) -> None:
        conf = self.app.load_config()
        try:
            with contextlib.closing(Ledger(ledger_url(conf), conf.ledger.timeout)) as ledger:
                ledger.migrate()
        except LedgerUnavailable as error:
            raise ConfigError(f"[ledger] connection: {error.for_operators()}") from None
        self.say("The ledger is up to date.")
