"""The history's SQLite file, which shares a disk with the ledger and must leave room for it."""

import contextlib
import json
import os
import shutil
import sqlite3
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from scheduler_worker.storage.ledger.errors import LedgerUnavailable

# The history leaves this much of the disk free, or a quarter of a disk that is very small.
RESERVE_BYTES = 256 << 20
# On a disk with no room for a copy, the decisions that are kept have to pass through memory.
_MOST_IN_MEMORY = 256 << 20

# This makes each commit cut the file down to the pages that are in use. It works only if it is set
# before the first write, so a file that an earlier release made may lack it.
_SHRINK_AT_COMMIT = "PRAGMA auto_vacuum = FULL"
_KEPT_ROWS = {
    "scheduler_decisions": "id NOT IN (SELECT value FROM json_each(:dropped))",
    "scheduler_decision_names": "time IN (SELECT time FROM main.scheduler_decisions)",
}


class Pages(NamedTuple):
    """How much of the file's space holds data, and how much is unused."""

    used_bytes: int
    free_bytes: int
    shrinks_at_commit: bool

    @classmethod
    def of(cls, connection: sa.Connection) -> "Pages":
        size, count, free, shrinks = (
            connection.exec_driver_sql(f"PRAGMA {name}").scalar_one()
            for name in ("page_size", "page_count", "freelist_count", "auto_vacuum")
        )
        return cls(size * (count - free), size * free, bool(shrinks))


class SQLiteFile:
    def __init__(self, path: Path) -> None:
        self.path = path = path.resolve()
        self._log = Path(f"{path}-wal")
        self._files = path, self._log, Path(f"{path}-shm")

    def create(self) -> None:
        if not _size_of(self.path):
            with contextlib.closing(sqlite3.connect(self.path)) as connection:
                connection.execute(_SHRINK_AT_COMMIT)

    @property
    def size(self) -> int:
        return sum(map(_size_of, self._files))

    @property
    def is_disk_full(self) -> bool:
        """Whether even deleting may fail, since that too is first written to the log."""
        free, reserve = self._disk()
        return free < reserve // 8

    def allowance(self, max_bytes: int) -> int:
        """The bytes that the history may take. Even on a full disk it keeps its last decisions."""
        free, reserve = self._disk()
        return min(max_bytes, max(self.size + free - reserve, reserve // 4))

    def check_room(self, connection: sa.Connection, incoming: int, max_bytes: int) -> None:
        def room() -> int:
            free, reserve = self._disk()
            return min(max_bytes - self.size, free - reserve)

        # What is written takes room in the log, and then in the file too.
        if room() < 2 * incoming:
            self.empty_log(connection, max_bytes)
            if room() < 2 * incoming:
                raise LedgerUnavailable(
                    "The history has no room.",
                    f"It stays within [history] max_size_mb, and leaves {self._disk()[1] >> 20} "
                    f"MiB of the disk of {self.path.parent} free for the ledger.",
                )

    def empty_log(self, connection: sa.Connection, max_bytes: int) -> None:
        """Raises if a reader keeps the log from being emptied, and the log has grown large."""
        patience = connection.exec_driver_sql("PRAGMA busy_timeout").scalar_one()
        for pragma in "busy_timeout = 0", "wal_checkpoint(TRUNCATE)", f"busy_timeout = {patience}":
            connection.exec_driver_sql(f"PRAGMA {pragma}").close()
        if _size_of(self._log) > self.allowance(max_bytes) // 8:
            raise LedgerUnavailable("The history waits for a long reader, such as a backup.")

    def room_for_a_copy(self) -> int:
        """The most bytes of decisions that `rebuild` can keep."""
        return max(self._room_beside(), _MOST_IN_MEMORY)

    def rebuild(self, dropped_ids: list[int], kept_bytes: int) -> None:
        """Replace the file with one that lacks these decisions, and that shrinks by itself.

        Unlike DELETE and VACUUM, this needs no free space. Other workers notice the new file.
        """
        copy, is_in_memory = Path(f"{self.path}.new"), kept_bytes > self._room_beside()
        copy.unlink(missing_ok=True)
        try:
            with contextlib.closing(sqlite3.connect(":memory:" if is_in_memory else copy)) as new:
                self._copy_into(new, dropped_ids)
                if is_in_memory:
                    os.truncate(self.path, 0)  # This frees it even if another worker has it open.
                for file in self._files:
                    file.unlink(missing_ok=True)
                if is_in_memory:
                    new.execute("VACUUM INTO ?", [str(copy)])
            copy.rename(self.path)
        finally:
            copy.unlink(missing_ok=True)

    def _copy_into(self, new: sqlite3.Connection, dropped_ids: list[int]) -> None:
        new.execute(_SHRINK_AT_COMMIT)
        new.execute("PRAGMA temp_store = MEMORY")
        new.execute("ATTACH ? AS old", [str(self.path)])
        # Tables are copied in the order of their creation, so decisions come before their names.
        schema = "SELECT type, name, sql FROM old.sqlite_master WHERE sql NOT NULL ORDER BY rowid"
        for kind, name, definition in new.execute(schema).fetchall():
            new.execute(definition)
            if kind == "table":
                rows = f"SELECT * FROM old.{name} WHERE {_KEPT_ROWS.get(name, 'true')}"
                new.execute(f"INSERT INTO main.{name} {rows}", {"dropped": json.dumps(dropped_ids)})
        new.commit()
        new.execute("DETACH old")

    def _room_beside(self) -> int:
        free, reserve = self._disk()
        return free - reserve // 2

    def _disk(self) -> tuple[int, int]:
        """The bytes that are free, and how many of them the history leaves alone."""
        total, _, free = shutil.disk_usage(next(filter(Path.exists, self.path.parents)))
        return free, min(RESERVE_BYTES, total // 4)


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # whatever opens the file will say what is wrong with its path
        return 0
