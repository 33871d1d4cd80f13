"""Filters on how busy a host is."""

import abc
from typing import ClassVar

import numpy as np
from oslo_config import cfg

from scheduler_worker.filters.base import CountingFilter
from scheduler_worker.hosts.capabilities import metric
from scheduler_worker.hosts.fleet import Figures, Fleet
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Request, Search


class _CeilingFilter(CountingFilter):
    """Keeps a count, to which each instance adds one, at or under a ceiling."""

    # The name of the option and, for the aggregate forms, of the metadata key.
    ceiling_key: ClassVar[str]
    per_aggregate: ClassVar[bool] = False
    counted: ClassVar[str]

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._ceiling: int = conf.filter_scheduler[self.ceiling_key]

    @abc.abstractmethod
    def count(self, figures: Figures) -> Column: ...

    def capacity(self, search: Search) -> Column:
        return np.maximum(self._ceilings(search.fleet) - self.count(search.fleet.figures), 0)

    def requirement(self, request: Request) -> str:
        return f"a host under its limit of {self.counted}"

    def why_not(self, host: HostState, search: Search) -> str:
        count = self.count(search.fleet.figures)
        ceiling = np.broadcast_to(self._ceilings(search.fleet), count.shape)[host.row]
        return f"has {count[host.row]:.0f} {self.counted}, and {self.ceiling_key} is {ceiling:.0f}"

    def _ceilings(self, fleet: Fleet) -> Column | float:
        if self.per_aggregate:
            return fleet.override(self.ceiling_key, self._ceiling, int)
        return self._ceiling


class IoOpsFilter(_CeilingFilter):
    ceiling_key = "max_io_ops_per_host"
    counted = "I/O operations"

    def count(self, figures: Figures) -> Column:
        return figures.num_io_ops


class AggregateIoOpsFilter(IoOpsFilter):
    per_aggregate = True


class NumInstancesFilter(_CeilingFilter):
    ceiling_key = "max_instances_per_host"
    counted = "instances"

    def count(self, figures: Figures) -> Column:
        return figures.num_instances


class AggregateNumInstancesFilter(NumInstancesFilter):
    per_aggregate = True


class MetricsFilter(Filter):
    once_per_request = True

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._names = [name for name, _ in conf.metrics.weight_setting]

    def mask(self, search: Search) -> Mask:
        mask = search.candidates
        for name in self._names:
            mask = mask & ~np.isnan(metric(search.fleet, name))
        return mask

    def requirement(self, request: Request) -> str:
        return "a host that reports its metrics"

    def why_not(self, host: HostState, search: Search) -> str:
        return f"reports no {', '.join(name for name in self._names if name not in host.metrics)}"
