"""Both ends of `update_reports`, in which a publisher sends only what has changed.

A report is known by a *digest* of all of it but its timestamp and load. An entry of the cast is one
of three things: a whole report, the changes since the report with the digest `base`, or a digest
alone, which says that the host is still so. The reader makes a whole report of each.
"""

import hashlib
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple, Self

import cachetools
import msgspec
from msgspec.structs import replace

from scheduler_worker.bus.wire.plain_json import as_plain_json
from scheduler_worker.bus.wire.report import check_report_bytes, dated, read_report
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import MAX_NODES
from scheduler_worker.model.report import HostReport
from scheduler_worker.model.value import Identifier, Name, NodeKey, Value

Json = dict[str, Any]
Part = Literal["hardware", "model"]

# These parts of a report are bulky and seldom change, so an entry may say that they are `kept`.
_KEYS_OF: dict[Part, tuple[str, ...]] = {
    "hardware": ("numa_cells", "pci_device_pools"),
    "model": ("traits", "supported_instances", "cpu_info", "nova_conductor_version"),
}
_MOMENT = ("timestamp", "load")
# A reader forgets a report that nobody has named for this long. If somebody then does, it asks.
_REMEMBER_SECONDS = 900


class Address(Value, frozen=True):
    """Where a publisher listens, and so where a worker can ask it for whole reports."""

    exchange: Name
    topic: Name
    server: Name


class Entry(Value, frozen=True):
    host: Name
    digest: Name
    timestamp: datetime | None = None
    load: Any = None
    report: Any = None
    base: Name | None = None
    kept: tuple[Part, ...] = ()
    # If this is given, `report` lists only the instances that are new or have changed.
    left: tuple[Identifier, ...] | None = None


class _Sent(NamedTuple):
    """What a writer remembers of a node's last report: hashes of its parts and its instances."""

    digest: str
    parts: dict[Part, int]
    instances: dict[str, int] | None


class Outgoing(NamedTuple):
    """A report that a message can carry, as it was when the publisher was given it."""

    key: NodeKey
    # This has the `host`, and the fields that the digest leaves out.
    heading: Json
    # All the rest is kept as JSON, which is small, and need not be read if it has not changed.
    text: bytes

    @classmethod
    def of(cls, report: Mapping[str, Any]) -> Self:
        """The report must have a `host`. Raises InvalidRequest."""
        fields, host = dict(report), report["host"]
        moment = {name: fields.pop(name) for name in _MOMENT if name in fields}
        text = as_plain_json(fields)
        # When the two objects are joined, a comma takes the place of two braces.
        check_report_bytes(len(text) + len(as_plain_json(moment)) - 1)
        key = str(host), str(fields.get("hypervisor_hostname") or host)
        return cls(key, msgspec.to_builtins({"host": host} | moment), text)

    def whole(self) -> Json:
        return msgspec.json.decode(self.text, type=Json) | self.heading


class ChangeWriter:
    """Turns reports into entries. Have it `forget` the hosts of any that were not sent."""

    def __init__(self) -> None:
        self._sent: dict[NodeKey, _Sent] = {}

    def write(self, report: Outgoing) -> Json:
        digest, before = hashlib.sha256(report.text).hexdigest()[:32], self._sent.get(report.key)
        entry = report.heading | {"digest": digest}
        if before and before.digest == digest:
            return entry
        fields = msgspec.json.decode(report.text)
        after = _Sent(digest, _hash_parts(fields), _hash_instances(fields.get("instances")))
        changes = _changes(fields, before, after) if before else {"report": fields}
        try:
            read_report(changes["report"] | report.heading, None)
        except InvalidRequest:
            # Workers will drop it and log why, so the next report must not build on it.
            return entry | {"report": fields}
        self._sent[report.key] = after
        return entry | changes

    def forget(self, hosts: Collection[str]) -> bool:
        """Has these hosts' next reports sent whole. Returns whether any of them had been sent."""
        keys = [key for key in self._sent if key[0] in hosts]
        for key in keys:
            del self._sent[key]
        return bool(keys)

    def forget_all(self) -> None:
        self._sent.clear()


def _hash_parts(fields: Json) -> dict[Part, int]:
    return {
        part: hash(msgspec.json.encode([fields.get(key) for key in keys]))
        for part, keys in _KEYS_OF.items()
        if not fields.keys().isdisjoint(keys)
    }


def _hash_instances(entries: Any) -> dict[str, int] | None:
    """Returns None unless this is a list of instances with a different UUID each."""
    if not isinstance(entries, list):
        return None
    hashes = {
        uuid: hash(msgspec.json.encode(entry))
        for entry in entries
        if isinstance(uuid := entry.get("uuid") if isinstance(entry, dict) else entry, str)
    }
    return hashes if len(hashes) == len(entries) else None


def _changes(fields: Json, before: _Sent, after: _Sent) -> Json:
    kept = [part for part, hashed in after.parts.items() if before.parts.get(part) == hashed]
    left_out = {key for part in kept for key in _KEYS_OF[part]}
    report = {key: value for key, value in fields.items() if key not in left_out}
    changes = {"base": before.digest, "kept": kept, "report": report}
    if before.instances is not None and after.instances is not None:
        listed = zip(after.instances.items(), fields["instances"], strict=True)
        report["instances"] = [
            x for (id, hashed), x in listed if before.instances.get(id) != hashed
        ]
        changes["left"] = [uuid for uuid in before.instances if uuid not in after.instances]
    return changes


class _Heard(Value, frozen=True):
    report: HostReport
    # It is the latest report of these publishers. Several bridges send the same ones.
    senders: tuple[Address, ...]


class ChangeReader:
    """Turns entries into whole reports. It is not thread-safe.

    It keeps each publisher's latest reports apart from the cache, which may drop one as outdated.
    """

    def __init__(self) -> None:
        self._heard = cachetools.TTLCache[str, _Heard](4 * MAX_NODES, _REMEMBER_SECONDS)

    def read(self, entry: Entry, sender: Address) -> HostReport | None:
        """Returns None if the entry builds on a report that we lack. Raises InvalidRequest."""
        base = self._move_on_from(entry.base, sender) if entry.base else None
        if not (heard := self._heard.get(entry.digest)):
            if entry.report is None or (entry.base and not base):
                return None
            report = read_report(entry.report, entry.host)
            heard = _Heard(_completed(report, entry, base) if base else report, ())
        if sender not in heard.senders:
            heard = replace(heard, senders=(*heard.senders, sender))
        self._heard[entry.digest] = heard
        return dated(heard.report, entry.timestamp, entry.load)

    def _move_on_from(self, digest: str, sender: Address) -> HostReport | None:
        """Returns a report that the sender has replaced, and keeps it only for other senders."""
        if not (heard := self._heard.pop(digest, None)):
            return None
        if others := tuple(each for each in heard.senders if each != sender):
            self._heard[digest] = replace(heard, senders=others)
        return heard.report


def _completed(report: HostReport, entry: Entry, base: HostReport) -> HostReport:
    if "hardware" in entry.kept:
        report = replace(report, hardware=base.hardware)
    if "model" in entry.kept:
        model = {name: getattr(base.facts, name) for name in _KEYS_OF["model"]}
        report = replace(report, facts=replace(report.facts, **model))
    if entry.left is not None:
        instances = {**(base.instances or {}), **(report.instances or {})}
        for uuid in entry.left:
            instances.pop(uuid, None)
        report = replace(report, instances=instances)
    return report
