"""The tables, and the form that a record takes in them."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Sequence
from importlib import resources
from threading import Lock
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from scheduler_worker.model.groups import Group, Membership
from scheduler_worker.model.holds import Hold, Slot
from scheduler_worker.model.maintenance import HostProgress, MaintenanceRun, Turn
from scheduler_worker.model.records import (
    Aggregate,
    Changes,
    Claim,
    FleetSize,
    HostType,
    Record,
    Watch,
)
from scheduler_worker.storage.ledger.errors import (
    LedgerUnavailable,
    UnreadableRecord,
    detail_of,
    name_of,
)

REVISION = "0002"

head = sa.table(
    "scheduler_head",
    sa.column("ledger_id"),
    sa.column("sequence"),
    # Tombstones up to this sequence are gone.
    sa.column("tombstones_purged_to"),
    # Only shadows have used this ledger.
    sa.column("is_shadow"),
)
records = sa.table(
    "scheduler_records",
    sa.column("kind"),
    # The kind and this digest are the primary key, as an id may be too long for an index.
    sa.column("id_digest"),
    # The id is bytes, so that no database folds case, pads with spaces or refuses a character.
    sa.column("id"),
    sa.column("sequence"),
    # The body is JSON, or NULL in a tombstone, which tells other workers that the record is gone.
    sa.column("body"),
    sa.column("written_at"),
)

KINDS: dict[str, type[Record]] = {
    "claim": Claim,
    "membership": Membership,
    "group": Group,
    "hold": Hold,
    "slot": Slot,
    "aggregate": Aggregate,
    "host_type": HostType,
    "fleet_size": FleetSize,
    "turn": Turn,
    "maintenance_run": MaintenanceRun,
    "host_progress": HostProgress,
    "watch": Watch,
}
KIND_NAMES = {kind: name for name, kind in KINDS.items()}

# These are what msgspec and json raise for a value that they cannot encode or decode.
CODEC_ERRORS = msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError

# Alembic keeps the migration in progress in module globals.
_alembic_lock = Lock()


# Whatever a JSON message can carry must be storable, or one odd name would fail every write.
# That includes half a surrogate pair and infinity, which msgspec's own encoder does not keep.
def encode_id(record_id: str) -> bytes:
    return record_id.encode(errors="surrogatepass")


def digest_of(stored_id: bytes) -> bytes:
    return hashlib.blake2b(stored_id, digest_size=16).digest()


def decode_id(stored: bytes) -> str:
    return str(stored, errors="surrogatepass")


def encode_body(record: Record) -> str:
    """Raises LedgerUnavailable for a record that would not decode, which would stop every worker.

    Only decoding checks a field against its type, so the body is decoded once before it is stored.
    """
    try:
        body = _to_json(record)
        _from_json(type(record), body)
    except CODEC_ERRORS as error:
        name = name_of(KIND_NAMES[type(record)], record.id)
        message = f"The {name} is not valid, and was not stored."
        raise LedgerUnavailable(message, f"{name}: {detail_of(error)}") from None
    return body


def decode_rows(rows: Iterable[Sequence[Any]]) -> Changes:
    """Each row is a kind, an id and a body. Raises UnreadableRecord."""
    changes: Changes = {}
    for kind_name, stored_id, body in rows:
        try:
            if (kind := KINDS.get(kind_name)) is None:
                raise ValueError("this release knows no such kind of record")
            changes[kind, decode_id(stored_id)] = None if body is None else _from_json(kind, body)
        except CODEC_ERRORS as error:
            # A tombstone that we cannot read is that of a record that we cannot have had.
            if body is not None:
                shown_id = str(stored_id, errors="backslashreplace")
                raise UnreadableRecord(kind_name, shown_id, str(error)) from None
    return changes


def _to_json(record: Record) -> str:
    with contextlib.suppress(UnicodeError):
        text = msgspec.json.encode(record).decode("ascii")
        if "null" not in text:  # msgspec writes infinity as null
            return text
    return json.dumps(msgspec.to_builtins(record))


def _from_json(kind: type[Record], body: str) -> Record:
    try:
        return msgspec.json.decode(body, type=kind)  # five times as fast as the way below
    except msgspec.DecodeError:
        return msgspec.convert(json.loads(body), kind, str_keys=True)


class Schema(NamedTuple):
    """Tables that are versioned together, and apart from any others in their database."""

    name: str
    # This is the package that has their migrations.
    versions: str
    version_table: str
    revision: str

    def upgrade(self, connection: sa.Connection) -> None:
        config = Config(attributes={"connection": connection, "version_table": self.version_table})
        config.set_main_option("path_separator", "newline")
        for option, package in (
            ("script_location", "scheduler_worker.storage.ledger.migrations"),
            ("version_locations", self.versions),
        ):
            config.set_main_option(option, str(resources.files(package)).replace("%", "%%"))
        with _alembic_lock:
            try:
                command.upgrade(config, self.revision)
            except CommandError:
                self.check(connection)
                raise

    def check(self, connection: sa.Connection) -> None:
        """Refuse a database whose tables are not the ones that this release reads."""
        found, table = None, sa.table(self.version_table, sa.column("version_num"))
        if sa.inspect(connection).has_table(table.name):
            found = connection.scalar(sa.select(table))
        if found is None:
            raise LedgerUnavailable(
                f"The {self.name} has no tables yet: run 'scheduler-manage db sync'.",
                f"{table.name} is missing or empty",
            )
        if found != self.revision:
            raise LedgerUnavailable(
                f"The {self.name} has schema {found}, and this release needs {self.revision}: "
                "stop every worker, and run the newest release's 'scheduler-manage db sync'.",
                f"{table.name} holds {found!r}",
            )


LEDGER = Schema(
    "ledger", "scheduler_worker.storage.ledger.migrations.versions", "scheduler_version", REVISION
)
