"""Finds a cloud's databases: two in nova.conf, and the cells' in the API database."""

import threading
import urllib.parse
from dataclasses import dataclass, field

from oslo_config import cfg

from scheduler_worker.model.errors import ConfigError
from scheduler_worker.openstack.bridge import tables
from scheduler_worker.openstack.bridge.database import Database

CELL0 = "00000000-0000-0000-0000-000000000000"
_URL_PARTS = ("scheme", "username", "password", "hostname", "port", "query", "fragment")


@dataclass(frozen=True)
class CellMapping:
    id: int
    uuid: str
    name: str | None
    database_connection: str = field(repr=False)
    disabled: bool

    def __str__(self) -> str:
        return f"cell {self.name} ({self.uuid})" if self.name else f"cell {self.uuid}"


class Databases:
    """Thread-safe. Raises ConfigError for options that cannot work, and connects only on use."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        api, self._options = conf.api_database, conf.database
        if not api.connection:
            raise ConfigError(
                "[api_database] connection: must be set; pass nova.conf as --config-file"
            )
        self.api = Database("[api_database] connection", api.connection, api, tables.API)
        # Has the service records of the control plane. It is cell0's, as a rule.
        self.main = None
        if url := self._options.connection:
            self.main = Database("[database] connection", url, self._options, tables.CELL)
        self._lock = threading.Lock()
        self._opened: dict[CellMapping, Database] = {}

    def cells(self) -> list[CellMapping]:
        """The cells that can have hosts, as they are now."""
        table = tables.cell_mappings
        with self.api.connect() as connection:
            rows = connection.execute(table.select().where(table.c.uuid != CELL0))
            cells = [CellMapping(**row) for row in rows.mappings()]
        with self._lock:
            for outdated in self._opened.keys() - cells:
                self._opened.pop(outdated).close()
        return cells

    def of(self, cell: CellMapping) -> Database:
        with self._lock:
            if cell not in self._opened:
                name = f"the database of {cell}"
                self._opened[cell] = Database(name, self._url(cell), self._options, tables.CELL)
            return self._opened[cell]

    def _url(self, cell: CellMapping) -> str:
        """A template, such as `{scheme}://{username}:{password}@db/nova`, takes ours as a base."""
        url = cell.database_connection
        if not any(f"{{{part}}}" in url for part in (*_URL_PARTS, "path")):
            return url
        if not self._options.connection:
            raise ConfigError(f"[database] connection: must be set, as {cell} has a templated URL")
        try:
            base = urllib.parse.urlsplit(self._options.connection)
            parts = {part: getattr(base, part) for part in _URL_PARTS}
            return url.format(path=base.path.lstrip("/"), **parts)
        except (LookupError, ValueError):
            raise ConfigError(
                f"cannot fill in the templated URL of {cell} from [database] connection"
            ) from None
