"""Finds a cloud's databases: nova.conf names two, and the API database names those of the cells."""

import threading
import urllib.parse
from dataclasses import dataclass, field

from oslo_config import cfg

from scheduler_worker.model.errors import ConfigError
from scheduler_worker.openstack.bridge import tables
from scheduler_worker.openstack.bridge.database import Database

# cell0 has no hosts. Nova puts the instances that could not be scheduled there.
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
    """All of a cloud's databases. It is thread-safe, and connects to each only on use.

    The constructor raises ConfigError for options that cannot work.
    """

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        api, self._options = conf.api_database, conf.database
        if not api.connection:
            raise ConfigError(
                "[api_database] connection: must be set; pass nova.conf as --config-file"
            )
        self.api = Database("[api_database] connection", api.connection, api, tables.API)
        # The main database, usually cell0's, has the service records of the control plane.
        self.main = None
        if url := self._options.connection:
            self.main = Database("[database] connection", url, self._options, tables.CELL)
        self._lock = threading.Lock()
        self._opened: dict[CellMapping, Database] = {}

    def cells(self) -> list[CellMapping]:
        """Reads the current list of cells, without cell0, and closes outdated connections."""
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
        """Returns the cell's database URL.

        A template such as `{scheme}://{username}:{password}@db/nova` is filled in from `[database]
        connection`, as Nova does.
        """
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
