"""Made-up rows for the history, and the size of its files."""

import contextlib
import itertools
import random
import sqlite3
import time

from scheduler_worker.model.history import HistoryEntry
from scheduler_worker.storage.history.archive import Archive, Row

_times = itertools.count(time.time() - 3600, 0.001)


def noise(length, seed=0):
    """Text that compresses to a little over half of its length."""
    return random.Random(seed).randbytes(length // 2).hex()


def row(project, name, spec=None):
    """A refusal in the last hour, later than the one before."""
    return Row.of(
        HistoryEntry(next(_times), "refused", name, project, (), (), "full", (), (), spec or {})
    )


def as_an_earlier_release_made_it(ledger_path, rows):
    """A history file that never shrinks by itself. Returns its path."""
    with contextlib.closing(Archive(f"sqlite:///{ledger_path}", timeout=60)) as archive:
        archive.add(rows)
    path = ledger_path.with_stem(f"{ledger_path.stem}-history")
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript("PRAGMA auto_vacuum = NONE; VACUUM")
    return path


def size_of_history(directory):
    """With its write-ahead log."""
    total = 0
    for path in directory.glob("*-history.*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total
