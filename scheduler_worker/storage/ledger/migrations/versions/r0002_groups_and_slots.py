"""Store groups and slots as records, allow ids of any length, and mark a shadow's ledger.

On SQLite and PostgreSQL all of this is one transaction. MariaDB commits each change to a table on
its own, so every step first looks at what is there, and a run that was killed can be run again.
"""

import hashlib
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

from scheduler_worker.storage.conversion_0002 import Json, convert
from scheduler_worker.storage.ledger.migrations.tables import create_if_missing

revision = "0002"
down_revision = "0001"

_HEAD, _RECORDS, _OLD_RECORDS = "scheduler_head", "scheduler_records", "scheduler_records_0001"
_COLUMNS = "kind", "id_digest", "id", "sequence", "body", "written_at"
_ROWS_PER_INSERT = 1_000

# A row is a record's kind, id and body.
_Row = tuple[str, bytes, str]


def upgrade() -> None:
    _lock_out_old_workers()
    _mark_a_shadows_ledger()
    if _has_table(_RECORDS) and "id_digest" not in _columns_of(_RECORDS):
        op.rename_table(_RECORDS, _OLD_RECORDS)
    _create_records_table()
    if _has_table(_OLD_RECORDS):
        _copy_records()
        # No new worker has written yet, as the revision is only set after this.
        op.drop_table(_OLD_RECORDS)


def _lock_out_old_workers() -> None:
    """Every transaction of an old worker begins by reading this column, and now fails there.

    The rename waits for a transaction that is under way, so all that was committed gets copied.
    """
    if "purged_to" in _columns_of(_HEAD):
        op.execute(f"ALTER TABLE {_HEAD} RENAME COLUMN purged_to TO tombstones_purged_to")


def _mark_a_shadows_ledger() -> None:
    if "is_shadow" not in _columns_of(_HEAD):
        column = sa.Column("is_shadow", sa.Boolean, nullable=False, server_default=sa.false())
        op.add_column(_HEAD, column)
    head = sa.table(_HEAD, sa.column("ledger_id", sa.String), sa.column("is_shadow", sa.Boolean))
    op.execute(sa.update(head).where(head.c.ledger_id.like("shadow-%")).values(is_shadow=True))


def _create_records_table() -> None:
    create_if_missing(
        _RECORDS,
        sa.Column("kind", sa.String(32)),
        sa.Column("id_digest", sa.LargeBinary().with_variant(sa.BINARY(16), "mysql")),
        sa.Column("id", sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql"), nullable=False),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("body", sa.Text().with_variant(mysql.LONGTEXT(), "mysql")),
        sa.Column("written_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("kind", "id_digest", name="scheduler_records_by_id"),
        sa.Index("scheduler_records_by_sequence", "sequence"),
    )


def _copy_records() -> None:
    """Tombstones are left behind, as every new worker begins by reading all records."""
    connection, now = op.get_bind(), time.time()
    reading = sa.text(f"SELECT kind, id, body FROM {_OLD_RECORDS} WHERE body IS NOT NULL")
    old_rows = connection.execute(reading).all()
    sequence = connection.scalar(sa.text(f"SELECT max(sequence) FROM {_OLD_RECORDS}"))
    rows = [
        dict(zip(_COLUMNS, (kind, _digest(id), id, sequence, body, now), strict=True))
        for kind, id, body in _converted(old_rows)
    ]
    records = sa.table(_RECORDS, *map(sa.column, _COLUMNS))
    connection.execute(sa.delete(records))
    for start in range(0, len(rows), _ROWS_PER_INSERT):
        connection.execute(sa.insert(records), rows[start : start + _ROWS_PER_INSERT])


def _converted(old_rows: Iterable[Sequence[Any]]) -> Iterator[_Row]:
    old: dict[str, list[Json]] = {"claim": [], "hold": []}
    for kind, id, body in old_rows:
        if kind not in old:
            yield kind, id, body
        elif _is_convertible(kind, body):
            old[kind].append(json.loads(body))
        else:
            # No worker knows this kind, so none decides until an operator has seen the record.
            yield f"unconverted_{kind}", id, body
    new = convert(old["claim"], old["hold"])
    by_kind = {"claim": new.claims, "group": new.groups, "hold": new.holds, "slot": new.slots}
    for kind, records in by_kind.items():
        for record in records:
            yield kind, record["id"].encode(errors="surrogatepass"), json.dumps(record)


def _is_convertible(kind: str, body: str) -> bool:
    try:
        alone = [json.loads(body)]
        convert(claims=alone if kind == "claim" else [], holds=alone if kind == "hold" else [])
    except ValueError:
        return False
    return True


def _digest(id: bytes) -> bytes:
    return hashlib.blake2b(id, digest_size=16).digest()


def _has_table(name: str) -> bool:
    return sa.inspect(op.get_bind()).has_table(name)


def _columns_of(table: str) -> set[str]:
    return {column["name"] for column in sa.inspect(op.get_bind()).get_columns(table)}
