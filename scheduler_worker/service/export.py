"""`host export`: one worker's cache at one moment, sent a page at a time.

The owner of the cache only takes a snapshot, which is quick. The worker keeps that until its last
page has been fetched, and the threads of the calls turn it into JSON while decisions go on.
"""

import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any

import cachetools
import msgspec

from scheduler_worker.bus.wire.listing import as_json, write_aggregate
from scheduler_worker.model.groups import Group, Membership
from scheduler_worker.model.holds import Hold, Slot
from scheduler_worker.model.priority import give_way
from scheduler_worker.model.records import Aggregate, Claim, HostType, Record
from scheduler_worker.service.configuration import rules_of
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.service.redaction import Redactor
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.state.snapshot import NodeSnapshot, Snapshot

Json = dict[str, Any]

FORMAT = 3
# The key under which each kind of the ledger's records is listed. Other kinds are left out.
RECORD_KEYS: dict[type[Record], str] = {
    Aggregate: "aggregates",
    Claim: "claims",
    Membership: "memberships",
    Group: "groups",
    Hold: "holds",
    Slot: "slots",
    HostType: "host_types",
}
# No other thread runs while a reply is encoded, which for this size takes about a millisecond.
PAGE_BYTES = 256 << 10
# A snapshot keeps old reports in memory, so it is dropped once nobody has asked for it this long.
_IDLE_SECONDS = 120
_MOST_UNDER_WAY = 16


class _Export:
    def __init__(self, snapshot: Snapshot, stale_after: float, redactor: Redactor) -> None:
        self._taken_at = snapshot.taken_at
        self._stale_after = stale_after
        self._redactor = redactor
        self._items: list[NodeSnapshot | Record] = [
            *sorted(snapshot.nodes, key=lambda node: node.report.key),
            *(record for record in snapshot.records if type(record) in RECORD_KEYS),
        ]

    def page(self, offset: int, room: int) -> tuple[bytes, int | None]:
        """The JSON of the items from `offset` on that fill `room`, and the next offset, if any."""
        lists: dict[str, list[msgspec.Raw]] = {key: [] for key in ("hosts", *RECORD_KEYS.values())}
        while room > 0 and offset < len(self._items):
            give_way()
            key, row = self._row(self._items[offset])
            lists[key].append(msgspec.Raw(text := as_json(row)))
            offset, room = offset + 1, room - len(text)
        part = {"format": FORMAT, "taken_at": self._taken_at, **lists}
        return msgspec.json.encode(part), offset if offset < len(self._items) else None

    def _row(self, item: NodeSnapshot | Record) -> tuple[str, object]:
        if isinstance(item, NodeSnapshot):
            report = self._redactor.report(item.report)
            is_stale = self._taken_at - item.reported_at > self._stale_after
            return "hosts", report | {"outage": "stale"} if is_stale else report
        key = RECORD_KEYS[type(item)]
        if isinstance(item, Aggregate):
            return key, write_aggregate(item)
        # A hold that an earlier release stored has each member's whole request.
        return key, self._redactor.hold(item) if isinstance(item, Hold) else item


class Exports:
    """The exports that are under way on this worker. Any thread may use it."""

    def __init__(self, scheduler: Scheduler, inspector: Inspector) -> None:
        self._scheduler = scheduler
        self._inspector = inspector
        self._lock = threading.Lock()
        self._by_id = cachetools.TTLCache[str, _Export](_MOST_UNDER_WAY, _IDLE_SECONDS)

    def begin(self, must_be_fresh: bool = False) -> Json:
        """Take a snapshot, and return its first page, whose `part` is still JSON text.

        Behind Nova, one that `must_be_fresh` shows all that Nova's API had finished by this call.
        """
        if must_be_fresh and (bridges := self._scheduler.bridges).are_expected:
            bridges.refresh(time.monotonic())
        first = self._page(secrets.token_hex(8), self._new_export(), 0)
        return first | {"rules": rules_of(self._scheduler.engine)}

    def parts(self, most_bytes: int) -> Iterator[bytes]:
        """Take a snapshot, and yield each part as JSON, for a reader that needs no bus."""
        export = self._new_export()
        offset: int | None = 0
        while offset is not None:
            part, offset = export.page(offset, most_bytes)
            yield part

    def resume(self, export_id: str, offset: int) -> Json | None:
        """A later page, or None if the export is another worker's or has been dropped."""
        with self._lock:
            export = self._by_id.get(export_id)
        return self._page(export_id, export, offset) if export else None

    def drop_abandoned(self) -> None:
        with self._lock:
            self._by_id.expire()

    def _new_export(self) -> _Export:
        stale_after = self._scheduler.configuration.cache_settings.stale_after
        return _Export(self._inspector.snapshot(), stale_after, self._scheduler.redactor())

    def _page(self, export_id: str, export: _Export, offset: int) -> Json:
        part, next_offset = export.page(offset, PAGE_BYTES)
        with self._lock:
            if next_offset is None:
                self._by_id.pop(export_id, None)
            else:
                self._by_id[export_id] = export
        return {"id": export_id, "next": next_offset, "part": part}
