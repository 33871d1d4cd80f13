"""Creates or migrates the ledger's and the history's tables as a worker starts."""

import contextlib
import logging

from oslo_config import cfg

from scheduler_worker.conf.worker import ledger_url
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.storage.history.archive import Archive
from scheduler_worker.storage.ledger import Ledger, LedgerUnavailable, MigrationUnderWay

LOG = logging.getLogger(__name__)


def set_up_tables(conf: cfg.ConfigOpts) -> bool:
    """Returns False after waiting `[ledger] timeout` for another replica that is doing the same."""
    try:
        for kind in Ledger, Archive:
            with contextlib.closing(kind(ledger_url(conf), conf.ledger.timeout)) as store:
                store.migrate()
    except MigrationUnderWay as error:
        LOG.warning("%s Waiting for it.", error)
        return False
    except LedgerUnavailable as error:
        raise ConfigError(f"[ledger] connection: {error.for_operators()}") from None
    return True
