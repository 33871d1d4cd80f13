"""A fleet file: host reports, a table of their flat fields, or the output of `host export`."""

import functools
import logging
import time
from collections.abc import Callable
from typing import Any

from scheduler_worker.cmd.manage.inputs import tables
from scheduler_worker.cmd.manage.inputs.tables import Entry, Vocabulary
from scheduler_worker.hosts.snapshot import NodeSnapshot, Snapshot
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.records import Claim, HostType, Record
from scheduler_worker.model.report import HostReport, Usage
from scheduler_worker.model.value import NodeKey, Value
from scheduler_worker.wire.fanouts import read_aggregate
from scheduler_worker.wire.objects import parse
from scheduler_worker.wire.report import read_report

LOG = logging.getLogger(__name__)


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
_VOCABULARY = Vocabulary(_READERS, _ALIASES, key="host")


class _Export(Value, frozen=True):
    hosts: list[dict[str, Any]]
    taken_at: float | None = None
    aggregates: list[Any] = []
    claims: list[Claim] = []
    host_types: list[HostType] = []


def read_fleet(path: str) -> Snapshot:
    reports: dict[NodeKey, HostReport] = {}
    records: list[Record] = []
    unknown: dict[str, int] = {}
    now = time.time()
    for entry in tables.read_entries(path, _VOCABULARY):
        with entry.blamed():
            is_export = isinstance(entry.fields.get("hosts"), list)
            export = parse(entry.fields, _Export, "") if is_export else _Export([_report(entry)])
            for fields in export.hosts:
                report = read_report(fields, None)
                if reports.setdefault(report.key, report) is not report:
                    raise InvalidRequest(f"host {report.host!r} is listed twice")
                if not is_export:
                    unknown = dict.fromkeys(report.extra, entry.line) | unknown
            records += [*map(read_aggregate, export.aggregates), *export.claims, *export.host_types]
            now = export.taken_at or now
    for name, line in sorted(unknown.items()):
        LOG.warning("%s, line %d: %r is no field of a report, nor in `labels`", path, line, name)
    if not reports:
        raise InvalidRequest(f"{path}: has no hosts")
    return Snapshot([NodeSnapshot(report, now) for report in reports.values()], records, now)


def _report(entry: Entry) -> dict[str, Any]:
    """A table's other columns are labels, such as `rack` and `availability_zone`."""
    given = entry.fields
    if "host" not in given:
        raise InvalidRequest("host: is missing")
    if not entry.is_row:
        return given
    if "memory_mb" not in given:
        raise InvalidRequest("memory_mb: is missing, so the host could take nothing")
    report = {name: _READERS[name](name, given[name]) for name in given.keys() & _READERS.keys()}
    return report | {
        "labels": {_label(name): given[name] for name in given.keys() - _READERS.keys()},
        "instances": [],
    }


@functools.cache
def _label(column: str) -> str:
    _VOCABULARY.check_spelling(column)
    label = "_".join(column.lower().replace("-", " ").split())
    return "availability_zone" if label == "zone" else label
