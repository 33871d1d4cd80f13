"""Filters on how busy a host is."""

from typing import ClassVar

import numpy as np
from oslo_config import cfg

from scheduler_worker.engine.filters.base import CountingFilter
from scheduler_worker.plugin import Column, Filter, HostState, Mask, Request, Search
from scheduler_worker.state.fleet.capabilities import metric
from scheduler_worker.state.fleet.fleet import Fleet


class _LimitFilter(CountingFilter):
    """Limits a count on each host, such as its I/O operations, to which each instance adds one."""

    # The option that sets the limit. With `per_aggregate`, metadata of that name overrides it.
    limit_key: ClassVar[str]
    per_aggregate: ClassVar[bool] = False
    # `figure` names the count's field in `Figures`, and `counted` names it in messages.
    figure: ClassVar[str]
    counted: ClassVar[str]

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._limit: int = conf.filter_scheduler[self.limit_key]

    def capacity(self, search: Search) -> Column:
        return self.headroom(search.fleet)

    def headroom(self, fleet: Fleet) -> Column:
        """Returns how far each node is below its limit."""
        count: Column = getattr(fleet.figures, self.figure)
        return np.maximum(self._limits(fleet) - count, 0)

    def requirement(self, request: Request) -> str:
        return f"a host under its limit of {self.counted}"

    def why_not(self, host: HostState, search: Search) -> str:
        count = getattr(search.figures, self.figure)
        limit = np.broadcast_to(self._limits(search.fleet), count.shape)[host.row]
        return f"has {count[host.row]:.0f} {self.counted}, and {self.limit_key} is {limit:.0f}"

    def _limits(self, fleet: Fleet) -> Column | float:
        if self.per_aggregate:
            return fleet.override(self.limit_key, self._limit, int)
        return self._limit


class IoOpsFilter(_LimitFilter):
    limit_key = "max_io_ops_per_host"
    counted = "I/O operations"
    figure = "num_io_ops"


class AggregateIoOpsFilter(IoOpsFilter):
    per_aggregate = True


class NumInstancesFilter(_LimitFilter):
    limit_key = "max_instances_per_host"
    counted = "instances"
    figure = "num_instances"


class AggregateNumInstancesFilter(NumInstancesFilter):
    per_aggregate = True


class MetricsFilter(Filter):
    """Passes hosts that report every metric in `[metrics] weight_setting`."""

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
