"""A fleet file: host reports, a table of their flat fields, or the output of `host export`."""

import functools
import logging
import re
import time
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from scheduler_worker.bus.wire.fanouts import read_aggregate
from scheduler_worker.bus.wire.load import why_load_is_ignored
from scheduler_worker.bus.wire.plain_json import as_plain_json
from scheduler_worker.bus.wire.report import check_report_size, read_report
from scheduler_worker.cmd import garbage
from scheduler_worker.cmd.manage.inputs import host_tables, instances, lookalikes, tables
from scheduler_worker.cmd.manage.inputs.host_tables import VOCABULARY
from scheduler_worker.cmd.manage.inputs.instances import Warn
from scheduler_worker.cmd.manage.inputs.tables import Entry, Vocabulary
from scheduler_worker.model import progress
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.groups import Group, Membership
from scheduler_worker.model.holds import Hold, Slot
from scheduler_worker.model.host_types import read_profiles
from scheduler_worker.model.load import Load
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.records import Claim, HostType, Record
from scheduler_worker.model.report import PCPU, HostReport, Instance, Inventory, Outage
from scheduler_worker.model.usage import Usage
from scheduler_worker.model.value import Amount, NodeKey, Value
from scheduler_worker.state.snapshot import NodeSnapshot, Snapshot
from scheduler_worker.storage.conversion_0002 import convert

LOG = logging.getLogger(__name__)

T = TypeVar("T")

# Exports that were made before reports had `outage` tell of one by these reasons.
_OUTAGES_BY_REASON: dict[str | None, Outage] = {
    "nova-compute is down": "down",
    "its cell's database does not answer": "stale",
    "stale when exported": "stale",
}
# Those exports have no `state` for an instance either, and give it only in this text of `movable`.
_STATE_AS_TEXT = re.compile(r"Nova does not move a server whose state is (\S+)")
_LOAD_VOCABULARY = Vocabulary(Load.__struct_fields__, {}, {}, key="cpu")


class _Export(Value, frozen=True):
    hosts: list[dict[str, Any]]
    format: Literal[3] = 3
    taken_at: Amount | None = None
    aggregates: list[dict[str, Any]] = []
    claims: list[Claim] = []
    memberships: list[Membership] = []
    groups: list[Group] = []
    holds: list[Hold] = []
    slots: list[Slot] = []
    host_types: list[HostType] = []

    def __post_init__(self) -> None:
        for claim in self.claims:
            _check_amounts(claim.usage, f"claim {claim.id!r}")
        for slot in self.slots:
            _check_amounts(slot.usage, f"slot {slot.id!r}")


class _OldExport(Value, frozen=True):
    """These parts of an export were different before it had a `format`."""

    claims: list[dict[str, Any]] = []
    holds: list[dict[str, Any]] = []


class _Fleet:
    """What has been read so far."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._reports: dict[NodeKey, HostReport] = {}
        self._records: list[Record] = []
        self._now = time.time()
        # This gives the first line on which each warning came up.
        self._doubts: dict[str, int] = {}

    def add(self, reports: Iterable[HostReport]) -> None:
        for report in reports:
            if self._reports.setdefault(report.key, report) is not report:
                raise InvalidRequest(f"host {report.host!r} is listed twice")

    def add_records(self, export: _Export) -> None:
        self._records += _still_valid(export.aggregates, read_aggregate, "name")
        self._records += [*export.groups, *export.holds, *export.slots]
        self._records += [*export.claims, *export.memberships, *export.host_types]
        self._now = export.taken_at or self._now

    def doubt(self, line: int, text: str) -> None:
        self._doubts.setdefault(text, line)

    def snapshot(self) -> Snapshot:
        for doubt, line in self._doubts.items():
            LOG.warning("%s, line %d: %s", self._path, line, doubt)
        if not self._reports:
            raise InvalidRequest(f"{self._path}: has no hosts")
        nodes = [NodeSnapshot(report, self._now) for report in self._reports.values()]
        return Snapshot(nodes, self._records, self._now)


def read_fleet(path: str) -> Snapshot:
    fleet, text = _Fleet(path), tables.read_text(path)
    with (
        progress.task("Reading the lines of the fleet file", text.count("\n")) as task,
        # JSON has no cycles, and collecting would walk all of a large export again and again.
        garbage.collect_after(garbage.NEVER),
    ):
        for entry in tables.entries_in(path, text, VOCABULARY):
            with entry.locating_errors():
                _read_entry(entry, fleet)
            task.done = entry.line
    snapshot = fleet.snapshot()
    lookalikes.warn_of(lookalikes.names_in(snapshot))
    return snapshot


def read_export(parts: Iterable[dict[str, Any]]) -> Snapshot:
    """Read an export that a worker is sending, so that nobody can have edited it."""
    fleet = _Fleet("The worker")
    for part in parts:
        with Entry("The worker's cache", 1, part).locating_errors():
            parsed = _parse_export(part)
            fleet.add(_still_valid(parsed.hosts, _read_host, "host"))
            fleet.add_records(parsed)
    return fleet.snapshot()


def _parse_export(fields: dict[str, Any]) -> _Export:
    if "format" not in fields:
        old = parse(fields, _OldExport, "")
        try:
            fields = fields | convert(old.claims, old.holds)._asdict()
        except ValueError as error:
            raise InvalidRequest(str(error)) from None
    return parse(fields, _Export, "")


def _check_amounts(usage: Usage, owner: str) -> None:
    amounts = usage.vcpus, usage.memory_mb, usage.disk_gb, *usage.resources.values()
    if not all(0 <= amount < 2**63 for amount in amounts):
        raise ValueError(f"{owner} has an amount that no host could give")


def _read_entry(entry: Entry, fleet: _Fleet) -> None:
    warn = functools.partial(fleet.doubt, entry.line)
    if host_tables.is_row(entry):
        fleet.add([_read_host(host_tables.report_of(entry, warn))])
    elif not isinstance(entry.fields.get("hosts"), list):
        fleet.add([_typed_host(entry.fields, warn)])
    elif (export := _parse_export(entry.fields)).taken_at is None:  # so no worker wrote it
        fleet.add(_typed_host(VOCABULARY.respelt(fields), warn) for fields in export.hosts)
        fleet.add_records(export)
    else:
        fleet.add(_still_valid(export.hosts, functools.partial(_exported_host, warn=warn), "host"))
        fleet.add_records(export)


def _typed_host(fields: dict[str, Any], warn: Warn) -> HostReport:
    """A report that a person wrote. A worker would pass over its slips, and we must not."""
    if "host" not in fields:
        raise InvalidRequest(f"host: is missing{VOCABULARY.near_miss('host', fields)}")
    as_plain_json(fields)
    for name in [each for each in fields if each.lower() == "state"]:
        if (of_state := host_tables.fields_of_state(fields[name])) is not None:
            fields = {key: value for key, value in fields.items() if key != name} | of_state
    fields = instances.normalise(host_tables.with_text_read(fields), warn)
    if isinstance(fields.get("load"), dict):
        fields["load"] = _LOAD_VOCABULARY.respelt(fields["load"])
    report = _read_host(fields)
    for name in sorted(report.extra.keys() - {"load"}):
        warn(f"{name!r} is no field of a report, nor in `labels`{VOCABULARY.guess(name, fields)}")
    for inventory in (fields.get("inventories") or {}).values():
        for name in sorted(set(inventory or ()) - set(Inventory.__struct_fields__)):
            warn(f"ignoring the field {name!r} of an inventory")
    _check_load(report, fields.get("load"), warn)
    report = instances.with_usage(report, fields, warn)
    instances.check_usage(report, warn)
    return report


def _check_load(report: HostReport, given: Any, warn: Warn) -> None:
    if given is None:
        return
    if not report.load:
        example = '{"cpu": 20.5, "instances": {"web-1": 1.7}}'
        warn(f"ignoring {why_load_is_ignored(report) or 'load'}. Write busy CPUs, as in {example}")
        return
    if report.usage.vcpus is None:
        warn("ignoring load, as vcpus is missing")
    elif report.load.cpu > report.usage.vcpus and PCPU not in report.inventories:
        warn("load.cpu is more than vcpus: it is a number of busy CPUs, and no percentage")
    for name in sorted(given.keys() - set(Load.__struct_fields__)):
        warn(f"ignoring the field {name!r} of a load{_LOAD_VOCABULARY.guess(name, given)}")
    for uuid in sorted(report.load.instances.keys() - (report.instances or ())):
        warn(f"load names the instance {uuid!r}, which the host does not list")


def _exported_host(fields: dict[str, Any], warn: Warn) -> HostReport:
    """People edit exports too. But one must open whole, with whatever a worker once took in."""
    check_report_size(fields)  # and that it is plain JSON
    try:
        fields = instances.normalise(fields, warn)
    except InvalidRequest as fault:
        warn(str(fault))
    return instances.with_usage(_read_host(fields), fields, warn)


def _read_host(fields: dict[str, Any]) -> HostReport:
    report = read_report(fields, None)
    if report.load and "measured_at" in fields["load"]:  # A worker has added what it remembers.
        report = replace(report, load=parse(fields["load"], Load, "load"))
    if outage := _OUTAGES_BY_REASON.get(report.disabled_reason):
        report = replace(report, enabled=False, outage=report.outage or outage)
    if any(isinstance(each.movable, str) for each in (report.instances or {}).values()):
        listed = (report.instances or {}).items()
        report = replace(report, instances={uuid: _with_state(each) for uuid, each in listed})
    try:  # The cache would object too, but could not say which line is at fault.
        read_profiles(report.facts.candidate_host_types)
    except ValueError as error:
        raise InvalidRequest(f"candidate_host_types: {error}") from None
    return report


def _with_state(instance: Instance) -> Instance:
    if not (in_text := _STATE_AS_TEXT.fullmatch(str(instance.movable))):
        return instance
    return replace(instance, mobility=replace(instance.mobility, state=in_text[1]))


def _still_valid(exported: list[dict[str, Any]], read: Callable[[Any], T], name: str) -> list[T]:
    """An earlier release may have taken in what a worker now drops."""
    valid = []
    for fields in progress.over(exported, "Reading the export"):
        try:
            valid.append(read(fields))
        except InvalidRequest as fault:
            LOG.warning("Leaving %.300r of the export out: %s", fields.get(name), fault)
    return valid
