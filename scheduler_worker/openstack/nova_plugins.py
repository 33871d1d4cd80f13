"""Filters and weighers that were written for Nova, run as they are. Call `load_nova` first."""

from typing import Any, ClassVar

import numpy as np
from nova import filters, weights
from nova.scheduler.weights import WeighedHost
from oslo_config import cfg

from scheduler_worker.openstack.nova_views import NovaHostState, request_spec
from scheduler_worker.plugin import Column, Filter, Mask, Search, Weigher


def adapt(nova_class: Any) -> type | None:
    """A plug-in class of the same name around one of Nova's. None for anything else."""
    if not isinstance(nova_class, type):
        return None
    name, members = nova_class.__name__, dict[str, Any](nova_class=nova_class)
    if issubclass(nova_class, filters.BaseFilter):
        members["once_per_request"] = getattr(nova_class, "run_filter_once_per_request", False)
        members["run_on_rebuild"] = getattr(nova_class, "RUN_ON_REBUILD", False)
        return type(name, (_NovaFilter,), members)
    if issubclass(nova_class, weights.BaseWeigher):
        return type(name, (_NovaWeigher,), members)
    return None


def _host_states(search: Search) -> list[NovaHostState]:
    return [NovaHostState(node, search) for node in search.candidate_hosts()]


class _NovaFilter(Filter):
    nova_class: ClassVar[Any]

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._filter = self.nova_class()

    def mask(self, search: Search) -> Mask:
        passed = self._filter.filter_all(_host_states(search), request_spec(search))
        return search.fleet.mask_of(state.node for state in passed or ())


class _NovaWeigher(Weigher):
    nova_class: ClassVar[Any]

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._weigher = self.nova_class()
        self.minval, self.maxval = self._weigher.minval, self._weigher.maxval

    def weigh(self, search: Search) -> Column:
        hosts = [WeighedHost(state, 0.0) for state in _host_states(search)]
        return _column(search, list(self._weigher.weigh_objects(hosts, request_spec(search))))

    def multipliers(self, search: Search) -> Column:
        return _column(search, list(map(self._weigher.weight_multiplier, _host_states(search))))


def _column(search: Search, values_of_candidates: list[float]) -> Column:
    column = np.zeros(len(search.fleet))
    column[search.candidates] = values_of_candidates
    return column
