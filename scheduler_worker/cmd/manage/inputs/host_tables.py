"""Converts a row of a table of hosts to the fields of a report."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from scheduler_worker.bus.wire.objects import text
from scheduler_worker.bus.wire.plain_json import as_plain_json
from scheduler_worker.cmd.manage.inputs import cells
from scheduler_worker.cmd.manage.inputs.tables import Entry, Vocabulary, first_match
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.report import FlatUsage


def _as_given(name: str, value: Any) -> Any:
    return value


_READERS: dict[str, Callable[[str, Any], Any]] = {
    **{
        name: cells.decimal_number if name.endswith("_ratio") else cells.whole_number
        for name in (*FlatUsage.__struct_fields__, "hypervisor_version")
    },
    **dict.fromkeys(("host", "host_ip", "hypervisor_hostname", "hypervisor_type"), _as_given),
    "enabled": cells.boolean,
    "traits": cells.words,
}
_ALIASES = {"ram": "memory_mb", "ram_mb": "memory_mb", "disk": "local_gb", "disk_gb": "local_gb"}
# These are the values of a `state` column in `host list` and `openstack hypervisor list`, and the
# report fields that each stands for.
_STATES: dict[str, dict[str, Any]] = {
    "up": {},
    "disabled": {"enabled": False},
    "down": {"outage": "down"},
    "stale": {"outage": "stale"},
}

_CPU = "(v?cpus?|(cpu)?(cores?|threads?)|processors?)"
_RAM = "(ram|mem|memory)"
_DISK = "(local)?(disk|storage|hdd|ssd)"
_TOTAL = "(total|physical|logical|installed|num|size|capacity|count|[kmgt]i?b)*"
_USED, _RATIO = "(used|inuse|allocated)", "((allocation|overcommit)?ratio|overcommit)"


def _in_either_order(resource: str, word: str) -> str:
    return f"^({word}{resource}|{resource}([kmgt]i?b)?{word})([kmgt]i?b)?$"


# These patterns match column names that mean exactly the field, so it is safe to advise renaming
# them. A name is matched in lower case and without separators.
_LOOKALIKES = {
    "cpu_allocation_ratio": _in_either_order(_CPU, _RATIO),
    "ram_allocation_ratio": _in_either_order(_RAM, _RATIO),
    "disk_allocation_ratio": _in_either_order(_DISK, _RATIO),
    "vcpus_used": _in_either_order(_CPU, _USED),
    "memory_mb_used": _in_either_order(_RAM, _USED),
    "local_gb_used": _in_either_order(_DISK, _USED),
    # In RVTools, "# CPU" counts sockets and "# vCPUs" those of the guests.
    "vcpus": f"^{_TOTAL}{_CPU}{_TOTAL}$|^#(cores|threads)$",
    "memory_mb": f"^#?{_TOTAL}{_RAM}{_TOTAL}$",
    "local_gb": f"^{_TOTAL}{_DISK}{_TOTAL}$",
    "enabled": "^(status|active|online|up)$",
    "traits": "^(cpu)?(flags|features)$",
    "host": "^(host|node|server|machine|hypervisor)?(name)?$",
    "availability_zone": "^(az|avail(ability)?zonename|availzone|zonename)$",
}
# The patterns of `_RELATED` match names that concern a field but may mean something else, such as a
# percentage or what is free. The first match counts.
_IN_USE = "^(?=.*(use|usage|util|free|avail|alloc)).*"
_RELATED = {
    "cpu_allocation_ratio": f"^(?=.*{_RATIO}).*{_CPU}",
    "ram_allocation_ratio": f"^(?=.*{_RATIO}).*{_RAM}",
    "disk_allocation_ratio": f"^(?=.*{_RATIO}).*{_DISK}",
    "vcpus_used": _IN_USE + _CPU,
    "memory_mb_used": _IN_USE + _RAM,
    "local_gb_used": _IN_USE + _DISK,
    "vcpus": _CPU,
    "local_gb": _DISK,
    "enabled": "status|^state$|disabled|maintenance|^(down|offline)$",
}
VOCABULARY = Vocabulary(
    _READERS, _ALIASES, _LOOKALIKES, key="host", other_keys=["hypervisor_hostname"]
)


def is_row(entry: Entry) -> bool:
    """Tells a table's row from a report. `openstack hypervisor list` gives rows even as JSON."""
    return entry.is_row or ("Hypervisor Hostname" in entry.names and "host" not in entry.fields)


def report_of(row: Entry, warn: Callable[[str], None]) -> dict[str, Any]:
    """Returns the report's fields. Columns that are not fields, such as `rack`, become labels."""
    as_plain_json(row.fields)
    given = {name: text(value) for name, value in row.fields.items()}
    columns = _fields_among(tuple(row.names))
    if "host" not in columns and "hypervisor_hostname" in given:
        given["host"] = given["hypervisor_hostname"]
    for name in "host", "memory_mb":
        if name not in given:
            raise InvalidRequest(f"{name}: is missing{_advice(name, row)}")
    report = with_text_read({name: given[name] for name in given if name in _READERS})
    as_written = {name: value for name, value in given.items() if name not in _READERS}
    labels = cells.unique_keys([(_label(name), value) for name, value in as_written.items()])
    if (of_state := fields_of_state(labels.get("state"))) is not None:
        report, columns = report | of_state, columns | {"enabled"}
    for warning in _warnings(as_written, columns | labels.keys()):
        warn(warning)
    # A table cannot list instances, but a host that uses nothing is known to have none.
    used = [value for name, value in report.items() if name.endswith("_used")]
    if used and not any(used):
        report["instances"] = []
    # A request or a rule may spell a label as the header does.
    return report | {"labels": labels | as_written}


def fields_of_state(state: Any) -> dict[str, Any] | None:
    """Returns the fields of a report that a host's state stands for, or None if it is no state."""
    return _STATES.get(str(state).lower())


def with_text_read(fields: dict[str, Any]) -> dict[str, Any]:
    """Converts the top-level fields that CSV or YAML gives as text to numbers, flags and lists."""
    return fields | {
        name: _READERS[name](name, value)
        for name, value in fields.items()
        if name in _READERS and isinstance(value, str)
    }


def _advice(missing: str, row: Entry) -> str:
    if advice := VOCABULARY.near_miss(missing, row.fields):
        return advice
    if missing == "memory_mb" and "Hypervisor Hostname" in row.names:
        # Nova has left the figures out since microversion 2.88.
        return "; use `openstack --os-compute-api-version 2.87 hypervisor list --long`"
    return ""


@functools.lru_cache
def _fields_among(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(filter(None, map(VOCABULARY.field, names)))


@functools.lru_cache
def _label(column: str) -> str:
    label = "_".join(column.lower().replace("-", " ").split())
    return "availability_zone" if label == "zone" else label


@functools.lru_cache
def _related_field(column: str) -> str | None:
    return VOCABULARY.likely(column) or first_match(_RELATED, column)


def _warnings(labels: dict[str, str], present: frozenset[str]) -> Iterator[str]:
    """Yields a warning for labels that may have been meant as a field that the table lacks."""
    by_field: dict[str, list[str]] = {}
    for name, value in labels.items():
        field = _related_field(name)
        # A label that is not a number, such as "CPU model" or "Disk type",
        # is not a misnamed figure.
        is_plausible = value[0].isdigit() or field not in FlatUsage.__struct_fields__
        if field and field not in present and field not in ("host", "host_ip") and is_plausible:
            by_field.setdefault(field, []).append(name)
    for field, names in by_field.items():
        if alike := next(filter(VOCABULARY.likely, names), None):
            yield f"the column {alike!r} is only a label{VOCABULARY.guess(alike)}"
        else:
            verdict = "is only a label" if len(names) == 1 else "are only labels"
            yield f"{field} is missing, and {', '.join(map(repr, names))} {verdict}"
