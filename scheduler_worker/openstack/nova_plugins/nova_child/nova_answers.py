"""What the worker may ask: each public function here."""

from __future__ import annotations

import collections
import importlib
import inspect
from typing import Any

from nova import filters, weights
from nova.scheduler import utils  # noqa: F401  (every filter imports it on its first call)
from nova.scheduler.weights import WeighedHost
from nova_views import Mirror
from oslo_utils import importutils

_plugins: dict[str, Any] = {}
_mirrors: dict[int, Mirror] = collections.defaultdict(Mirror)


def describe(path: str) -> Any:
    """A plug-in class, or the list that a function gives. None if not written for Nova."""
    module, _, name = path.replace(":", ".").rpartition(".")
    found = getattr(importlib.import_module(module), name)
    if not inspect.isfunction(found):
        return _describe_class(found, path=f"{module}.{name}")
    classes = [_describe_class(each, f"{each.__module__}.{each.__name__}") for each in found()]
    return classes if all(classes) else None


def build(paths: list[str]) -> None:
    _plugins.update((path, importutils.import_object(path)) for path in paths)


def passing(path: str, **news: Any) -> list[int]:
    hosts, spec, index = _catch_up(**news)
    if _plugins[path].run_filter_for_index(index):
        hosts = _plugins[path].filter_all(hosts, spec) or ()
    return [host.row for host in hosts]


def weigh(path: str, **news: Any) -> list[Any]:
    """With the ends of the scale, which a weigher may move as it goes."""
    hosts, spec, _ = _catch_up(**news)
    weigher = _plugins[path]
    values = list(map(float, weigher.weigh_objects([WeighedHost(h, 0.0) for h in hosts], spec)))
    return [
        values,
        *(end if end is None else float(end) for end in (weigher.minval, weigher.maxval)),
    ]


def multipliers(path: str, **news: Any) -> list[float]:
    return [float(_plugins[path].weight_multiplier(host)) for host in _catch_up(**news)[0]]


def _describe_class(found: Any, path: str) -> dict[str, Any] | None:
    if not (
        isinstance(found, type) and issubclass(found, (filters.BaseFilter, weights.BaseWeigher))
    ):
        return None
    return {
        "path": path,
        "is_filter": issubclass(found, filters.BaseFilter),
        "once_per_request": bool(getattr(found, "run_filter_once_per_request", False)),
        "run_on_rebuild": bool(getattr(found, "RUN_ON_REBUILD", False)),
    }


def _catch_up(
    mirror: int, in_use: list[int], changes: dict[str, Any], rows: list[int], turn: dict[str, Any]
) -> tuple[Any, Any, int]:
    for unused in _mirrors.keys() - in_use:
        del _mirrors[unused]
    current = _mirrors[mirror]
    current.update(**changes)
    return current.host_states(rows), current.request_spec(turn), turn["index"]
