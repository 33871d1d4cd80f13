"""The ledgers that earlier releases wrote, in tests/data/ledger-COMMIT."""

import contextlib
import json
import sqlite3

import sqlalchemy as sa

from scheduler_worker.storage.history.archive import SCHEMA as HISTORY
from scheduler_worker.storage.ledger.databases import database_at
from scheduler_worker.storage.ledger.schema import LEDGER
from tests.support.project import TOP

DATA = TOP / "tests/data"
# The options with which they were written.
CONFIG = {
    "filter_scheduler": {
        "enabled_filters": [
            *("ComputeFilter", "ServerGroupAntiAffinityFilter", "ServerGroupAffinityFilter"),
            *("AggregateInstanceExtraSpecsFilter", "DynamicAggregateFilter"),
            *("DiversityFilter", "ExclusivityFilter", "NoExclusivityFilter"),
        ]
    },
    "dynamic_aggregates": {"flavor_types": ["gv"], "rules_file": DATA / "ledger-rules.json"},
}


class Dump:
    def __init__(self, commit):
        self.directory = DATA / f"ledger-{commit}"

    def json(self, name):
        return json.loads((self.directory / name).read_text())

    def load_into(self, url):
        """Fill an empty database with the tables and the rows that the release left."""
        load(url, LEDGER, (self.directory / "ledger.sql").read_text())
        if (history := self.directory / "history.sql").exists():
            is_sqlite = url.startswith("sqlite")
            beside = url.removesuffix(".sqlite") + "-history.sqlite"
            load(beside if is_sqlite else url, HISTORY, history.read_text())


def load(url, schema, script):
    """Copy a SQLite dump of revision 0001 into a database of any kind."""
    database = database_at(url, timeout=60)
    with database.migration() as connection:
        schema._replace(revision="0001").upgrade(connection)
    with contextlib.closing(sqlite3.connect(":memory:")) as source, database.connect() as target:
        source.executescript(script)
        source.row_factory = sqlite3.Row
        tables = "SELECT name FROM sqlite_master WHERE type = 'table'"
        for (name,) in source.execute(tables).fetchall():
            if rows := list(map(dict, source.execute(f"SELECT * FROM {name}"))):
                table = sa.table(name, *map(sa.column, rows[0]))
                target.execute(sa.delete(table))
                target.execute(sa.insert(table), rows)
        target.commit()
