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
# A source reads a value from a node, and says which kind of change can alter that value.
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
# These are plain strings that differ on every node, so a path that goes into one matches nothing.
_NAMES = ("host", "nodename", "hypervisor_hostname", "uuid", "host_ip")
_FACTS = ("cell_uuid", "hypervisor_type", "hypervisor_version", "cpu_info", "supported_instances")
_RATIOS = ("cpu_allocation_ratio", "ram_allocation_ratio", "disk_allocation_ratio")
_MAPS = ("stats", "metrics")


def _service(node: HostState) -> dict[str, Any]:
    return {"disabled": not node.report.enabled, "disabled_reason": node.report.disabled_reason}


# These are the attributes that Nova's HostState has too.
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
    """A value that a node may have, named by a path such as `("cpu_info", "vendor")`.

    The first part is an attribute, a key of the report, or a key of its `stats`. The value is None
    on a node that lacks it.
    """

    path: Path

    @property
    def counts_claims(self) -> bool:
        """Whether placing an instance on a node changes the value."""
        return self.path[0] in _FIGURES

    def of(self, node: HostState) -> Any:
        first, *rest = self.path
        value_of, _ = _SOURCES.get(first) or _site_defined_key(first)
        return _descend(_thaw(_freeze(value_of(node))), rest)

    def figure(self, fleet: Fleet) -> Column | None:
        """Returns the value as a column, if it is a number that few nodes share, or else None.

        The column has NaN where a node lacks the value.
        """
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
        """Returns each node's verdict, asking once per distinct value, like `Categories.judge`."""
        if self._is_nowhere(fleet):
            return np.full(len(fleet), verdict_on(None), dtype)
        # The nodes are grouped by the start of the path, so that paths with the same start share
        # the work.
        depth = 2 if self.path[0] in _MAPS else 1
        stem, rest = self.path[:depth], self.path[depth:]
        value_of, on = _SOURCES.get(stem[0]) or _site_defined_key(stem[0])
        values = fleet.categories(
            (Capability, stem), lambda node: _freeze(_descend(value_of(node), stem[1:])), on
        )
        return values.judge(
            (rest, question), lambda value: verdict_on(_descend(_thaw(value), rest)), dtype
        )

    def _is_nowhere(self, fleet: Fleet) -> bool:
        """Whether it is certain, without asking each node, that no node has the value."""
        match self.path:
            case ("metrics", _, _, *_):
                return True
            case ("stats" | "metrics", key, *_):
                pass
            case (name, *rest) if name in _SOURCES:
                return bool(rest) and name in (*_NAMES, *_FIGURES, *FlatUsage.__struct_fields__)
            case _:
                key = self.path[0]
        return (
            key
            not in fleet.view(
                _site_defined_keys, lambda: Vocabulary(_site_defined_keys, Change.USAGE)
            ).names
        )


def metric(fleet: Fleet, name: str, unit: Callable[[float], float] = float) -> Column:
    """Returns one metric of every node, with NaN where a node does not report it."""
    return fleet.derive(
        (metric, name, unit), lambda node: unit(node.metrics.get(name, math.nan)), Change.USAGE
    )


def summable(value: float) -> float:
    """Shrinks a metric, so that metrics can be weighted, added and scaled without overflow.

    Dividing by a power of two is exact, so the result after scaling to 0..1 is the same to the last
    bit.
    """
    return 0.0 if abs(value) < 1e-200 else math.ldexp(value, -64)


def _site_defined_key(key: str) -> _Source:
    return lambda node: node.stats.get(key, node.capabilities.get(key)), Change.USAGE


def _site_defined_keys(node: HostState) -> Iterable[str]:
    report = node.report
    return *report.stats, *report.metrics, *report.extra


def _descend(value: Any, path: Iterable[str]) -> Any:
    for part in path:
        if isinstance(value, str):  # Nova's `stats` hold anything nested as JSON text.
            try:
                value = msgspec.json.decode(value)
            except (msgspec.DecodeError, RecursionError):
                return None
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _freeze(value: Any) -> Hashable:
    """Returns a hashable form of a value, which keeps 1, 1.0 and True apart."""
    return value if value is None or type(value) in (str, int) else msgspec.json.encode(value)


def _thaw(value: Hashable) -> Any:
    return msgspec.json.decode(value) if isinstance(value, bytes) else value
