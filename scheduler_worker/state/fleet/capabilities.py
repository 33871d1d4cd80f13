"""What a node says of itself, looked up by the names that extra specs and queries use."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from scheduler_worker.model.report import FlatUsage
from scheduler_worker.state.columns.table import Column
from scheduler_worker.state.columns.tally import Vocabulary
from scheduler_worker.state.fleet.fleet import Change, Fleet
from scheduler_worker.state.fleet.state import HostState

Path = tuple[str, ...]
_Source = tuple[Callable[[HostState], Any], Change]

_FIGURES = (
    "total_usable_ram_mb",
    "free_ram_mb",
    "total_usable_disk_gb",
    "free_disk_mb",
    "vcpus_total",
    "vcpus_used",
    "num_instances",
    "num_io_ops",
    "failed_builds",
    "disk_mb_used",
)
# These differ from node to node and have no parts, so a path into one need ask no node.
_NAMES = ("host", "nodename", "hypervisor_hostname", "uuid", "host_ip")
_FACTS = ("cell_uuid", "hypervisor_type", "hypervisor_version", "cpu_info", "supported_instances")
_RATIOS = ("cpu_allocation_ratio", "ram_allocation_ratio", "disk_allocation_ratio")
_MAPS = ("stats", "metrics")


def _service(node: HostState) -> dict[str, Any]:
    return {"disabled": not node.report.enabled, "disabled_reason": node.report.disabled_reason}


# The attributes that Nova's HostState has too, and what can change each.
ATTRIBUTES: dict[str, _Source] = {
    **{name: (attrgetter(name), Change.FACTS) for name in (*_NAMES, *_FACTS)},
    **{name: (attrgetter(name), Change.HARDWARE) for name in _RATIOS},
    **{name: (attrgetter(name), Change.USAGE) for name in (*_FIGURES, *_MAPS)},
    "service": (_service, Change.USAGE),
}
_SOURCES: dict[str, _Source] = {
    **{
        key: (attrgetter(f"report.usage.{key}"), Change.USAGE)
        for key in FlatUsage.__struct_fields__
    },
    "enabled": (attrgetter("report.enabled"), Change.USAGE),
    "labels": (attrgetter("report.facts.labels"), Change.FACTS),
    "traits": (lambda node: sorted(node.traits), Change.FACTS),
    **ATTRIBUTES,
}
# The keys of a report that Nova has no attribute for.
REPORT_KEYS = _SOURCES.keys() - ATTRIBUTES.keys()


@dataclasses.dataclass(frozen=True, slots=True)
class Capability:
    """A value that each node may have, such as `("cpu_info", "vendor")`. None where it has not.

    The first part is an attribute, a key of the report, or a key of its `stats`.
    """

    path: Path

    @property
    def counts_claims(self) -> bool:
        return self.path[0] in _FIGURES

    def of(self, node: HostState) -> Any:
        first, *rest = self.path
        value_of, _ = _SOURCES.get(first) or _free_key(first)
        return _descend(_thaw(_freeze(value_of(node))), rest)

    def figure(self, fleet: Fleet) -> Column | None:
        """Its column, if it is a number that few nodes share. Not a number where it is missing."""
        match self.path:
            case ("disk_mb_used" as name,):
                return fleet.derive((Capability, name), *ATTRIBUTES[name])
            case (name,) if name in _FIGURES:
                return np.asarray(getattr(fleet.figures, name))
            case ("metrics", name) if not self._is_nowhere(fleet):
                return metric(fleet, name)
        return None

    def judge(
        self, fleet: Fleet, question: Hashable, verdict_on: Callable[[Any], Any], dtype: Any = bool
    ) -> NDArray[Any]:
        """Each node's verdict, asked once per distinct value, as in `Categories.judge`."""
        if self._is_nowhere(fleet):
            return np.full(len(fleet), verdict_on(None), dtype)
        # The nodes are sorted by as little of the path as gives few distinct values.
        depth = 2 if self.path[0] in _MAPS else 1
        stem, rest = self.path[:depth], self.path[depth:]
        value_of, on = _SOURCES.get(stem[0]) or _free_key(stem[0])
        values = fleet.categories(
            (Capability, stem), lambda node: _freeze(_descend(value_of(node), stem[1:])), on
        )
        return values.judge(
            (rest, question), lambda value: verdict_on(_descend(_thaw(value), rest)), dtype
        )

    def _is_nowhere(self, fleet: Fleet) -> bool:
        """Whether no node has it, as far as can be told without asking each."""
        match self.path:
            case ("metrics", _, _, *_):
                return True
            case ("stats" | "metrics", key, *_):
                pass
            case (name, *rest) if name in _SOURCES:
                return bool(rest) and name in (*_NAMES, *_FIGURES, *FlatUsage.__struct_fields__)
            case _:
                key = self.path[0]
        return key not in fleet.view(_free_keys, lambda: Vocabulary(_free_keys, Change.USAGE)).names


def metric(fleet: Fleet, name: str, unit: Callable[[float], float] = float) -> Column:
    """Not a number where a node does not report it."""
    return fleet.derive(
        (metric, name, unit), lambda node: unit(node.metrics.get(name, math.nan)), Change.USAGE
    )


def summable(value: float) -> float:
    """In a unit in which metrics can be weighted, added up and scaled to 0..1 without overflow.

    A power of two changes no digit, so the scaled result is the same to the last bit.
    """
    return 0.0 if abs(value) < 1e-200 else math.ldexp(value, -64)


def _free_key(key: str) -> _Source:
    return lambda node: node.stats.get(key, node.capabilities.get(key)), Change.USAGE


def _free_keys(node: HostState) -> Iterable[str]:
    report = node.report
    return *report.stats, *report.metrics, *report.extra


def _descend(value: Any, path: Iterable[str]) -> Any:
    for part in path:
        if isinstance(value, str):  # Nova's `stats` hold anything nested as JSON text
            try:
                value = msgspec.json.decode(value)
            except (msgspec.DecodeError, RecursionError):
                return None
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _freeze(value: Any) -> Hashable:
    """Hashable, and keeping apart what Python holds equal, such as 1, 1.0 and True."""
    return value if value is None or type(value) in (str, int) else msgspec.json.encode(value)


def _thaw(value: Hashable) -> Any:
    return msgspec.json.decode(value) if isinstance(value, bytes) else value
