"""A fleet file: host reports, a table of their flat fields, or the output of `host export`."""

import functools
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from msgspec.structs import replace

from scheduler_worker.cache.snapshot import NodeSnapshot, Snapshot
from scheduler_worker.cmd.manage.inputs import tables
from scheduler_worker.cmd.manage.inputs.tables import Entry, Vocabulary
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.holds import Hold
from scheduler_worker.model.host_types import read_profiles
from scheduler_worker.model.records import Claim, HostType, Record
from scheduler_worker.model.report import HostReport, Outage, Usage
from scheduler_worker.model.value import Amount, NodeKey, Value
from scheduler_worker.wire.fanouts import read_aggregate
from scheduler_worker.wire.objects import parse
from scheduler_worker.wire.plain_json import check_plain
from scheduler_worker.wire.report import read_report

LOG = logging.getLogger(__name__)

T = TypeVar("T")


def _as_given(name: str, value: Any) -> Any:
    return value


_READERS: dict[str, Callable[[str, Any], Any]] = {
    **{
        name: tables.decimal_number if name.endswith("_ratio") else tables.whole_number
        for name in (*Usage.__struct_fields__, "hypervisor_version")
    },
    **dict.fromkeys(("host", "hypervisor_hostname", "hypervisor_type"), _as_given),
    "enabled": tables.truth,
    "traits": tables.words,
}
_ALIASES = {"ram": "memory_mb", "ram_mb": "memory_mb", "disk": "local_gb", "disk_gb": "local_gb"}
_CPU, _RAM, _DISK = "cpu|core|thread|processor", "ram|mem", "disk|storage|hdd|ssd"
_RATIO, _USE = "^(?=.*(ratio|overcommit)).*", "^(?=.*(use|usage|free|avail|alloc)).*"
# The first that matches counts.
_LOOKALIKES = {
    "cpu_allocation_ratio": f"{_RATIO}({_CPU})",
    "ram_allocation_ratio": f"{_RATIO}({_RAM})",
    "disk_allocation_ratio": f"{_RATIO}({_DISK})",
    "vcpus_used": f"{_USE}({_CPU})",
    "memory_mb_used": f"{_USE}({_RAM})",
    "local_gb_used": f"{_USE}({_DISK})",
    "vcpus": _CPU,
    "memory_mb": _RAM,
    "local_gb": _DISK,
    "enabled": "status|^state$|disabled|maintenance|^(active|online|up|down)$",
    "traits": "flags|features",
    "host": "^(host|node|server|machine|hypervisor)?(name)?$",
    "availability_zone": "^az$|^(?!availabilityzone$)(avail|zone).*(zone|name)",
}
_VOCABULARY = Vocabulary(_READERS, _ALIASES, _LOOKALIKES, key="host")
# Exports that were made before reports had `outage` tell of one by these reasons.
_OUTAGES_BY_REASON: dict[str | None, Outage] = {
    "nova-compute is down": "down",
    "its cell's database does not answer": "stale",
    "stale when exported": "stale",
}


class _Export(Value, frozen=True):
    hosts: list[dict[str, Any]]
    taken_at: Amount | None = None
    aggregates: list[dict[str, Any]] = []
    claims: list[Claim] = []
    host_types: list[HostType] = []
    holds: list[Hold] = []

    def __post_init__(self) -> None:
        for claim in self.claims:
            amounts = claim.vcpus, claim.memory_mb, claim.disk_gb, *claim.resources.values()
            if not all(0 <= amount < 2**63 for amount in amounts):
                raise ValueError(f"claim {claim.id!r} has an amount that no host could give")


def read_fleet(path: str) -> Snapshot:
    return _snapshot(path, tables.read_entries(path, _VOCABULARY))


def read_export(export: dict[str, Any]) -> Snapshot:
    return _snapshot("The worker", [Entry("The worker's cache", 1, export)])


def _snapshot(path: str, entries: list[Entry]) -> Snapshot:
    reports: dict[NodeKey, HostReport] = {}
    records: list[Record] = []
    # The first line of each.
    doubts: dict[str, int] = {}
    now = time.time()
    for entry in entries:
        with entry.blamed():
            if isinstance(entry.fields.get("hosts"), list):
                export = parse(entry.fields, _Export, "")
                read = _still_valid(export.hosts, _read_host, "host")
                records += _still_valid(export.aggregates, read_aggregate, "name")
                records += [*export.claims, *export.host_types, *export.holds]
                now = export.taken_at or now
            else:
                read = [_read_host(_report(entry))]
                for doubt in _doubts(entry, read[0]):
                    doubts.setdefault(doubt, entry.line)
            for report in read:
                if reports.setdefault(report.key, report) is not report:
                    raise InvalidRequest(f"host {report.host!r} is listed twice")
    for doubt, line in doubts.items():
        LOG.warning("%s, line %d: %s", path, line, doubt)
    if not reports:
        raise InvalidRequest(f"{path}: has no hosts")
    return Snapshot([NodeSnapshot(report, now) for report in reports.values()], records, now)


def _read_host(fields: dict[str, Any]) -> HostReport:
    report = read_report(fields, None)
    if outage := _OUTAGES_BY_REASON.get(report.disabled_reason):
        report = replace(report, enabled=False, outage=report.outage or outage)
    try:  # the cache would object only later, and to no line
        read_profiles(report.facts.candidate_host_types)
    except ValueError as error:
        raise InvalidRequest(f"candidate_host_types: {error}") from None
    return report


def _still_valid(exported: list[dict[str, Any]], read: Callable[[Any], T], name: str) -> list[T]:
    """An earlier release may have taken in what a worker now drops."""
    valid = []
    for fields in exported:
        try:
            valid.append(read(fields))
        except InvalidRequest as fault:
            LOG.warning("Leaving %.300r of the export out: %s", fields.get(name), fault)
    return valid


def _report(entry: Entry) -> dict[str, Any]:
    """A table's other columns are labels, such as `rack` and `availability_zone`."""
    given = entry.fields
    for name in ("host", "memory_mb") if entry.is_row else ("host",):
        if name not in given:
            raise InvalidRequest(f"{name}: is missing{_VOCABULARY.near_miss(name, given)}")
    if not entry.is_row:
        check_plain(given)
        return given
    report = {name: _READERS[name](name, given[name]) for name in given if name in _READERS}
    as_written = {name: value for name, value in given.items() if name not in _READERS}
    labels = {_label(name): value for name, value in as_written.items()}
    if len(labels) < len(as_written):
        raise InvalidRequest(f"{max(labels, key=[*map(_label, as_written)].count)}: is given twice")
    # A table cannot list instances, so it can only tell of a host that has none.
    used = [value for name, value in report.items() if name.endswith("_used")]
    if used and not any(used):
        report["instances"] = []
    # A request or a rule may spell a label as the header does.
    return report | {"labels": labels | as_written}


@functools.lru_cache
def _label(column: str) -> str:
    _VOCABULARY.check_spelling(column)
    label = "_".join(column.lower().replace("-", " ").split())
    return "availability_zone" if label == "zone" else label


def _doubts(entry: Entry, report: HostReport) -> Iterator[str]:
    for name in sorted(report.extra):
        yield f"{name!r} is no field of a report, nor in `labels`{_VOCABULARY.guess(name)}"
    for name, value in entry.fields.items() if entry.is_row else ():
        if name not in _READERS and (field := _VOCABULARY.likely(name)):
            # "CPU model" and "Disk type" are labels indeed.
            is_figure = field in Usage.__struct_fields__
            if field != "host" and (value[0].isdigit() or not is_figure):
                yield f"the column {name!r} is only a label{_VOCABULARY.guess(name)}"
