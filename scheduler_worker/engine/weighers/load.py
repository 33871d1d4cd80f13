"""Weighers on how busy a host is, and how well its builds go."""

import numpy as np
from oslo_config import cfg

from scheduler_worker.engine.weighers.base import FigureWeigher
from scheduler_worker.plugin import Column, NoValidHost, Request, Search, Weigher
from scheduler_worker.state.fleet.capabilities import metric, summable


class IoOpsWeigher(FigureWeigher):
    multiplier_key = "io_ops_weight_multiplier"
    figure = "num_io_ops"
    minval = 0


class NumInstancesWeigher(FigureWeigher):
    multiplier_key = "num_instances_weight_multiplier"
    figure = "num_instances"


class BuildFailureWeigher(FigureWeigher):
    """Avoids hosts on which builds have failed, until `build_failure_expiry` has passed."""

    multiplier_key = "build_failure_weight_multiplier"
    figure = "failed_builds"

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        super().__init__(conf)
        self._expiry: float = conf.filter_scheduler.build_failure_expiry

    def multipliers(self, search: Search) -> Column | float:
        # As in Nova, the option is a positive number that gives the size of a penalty.
        return -super().multipliers(search)

    def weigh(self, search: Search) -> Column:
        failures = super().weigh(search)
        if not self._expiry:
            return failures
        return failures * (search.figures.failed_at > search.now - self._expiry)


class MetricsWeigher(Weigher):
    """Weighs hosts by the weighted sum of the metrics in `[metrics] weight_setting`."""

    multiplier_key = "metrics_weight_multiplier"

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        options = conf.metrics
        self.multiplier = options.weight_multiplier
        self._ratios: list[tuple[str, float]] = options.weight_setting
        self._required: bool = options.required
        self._unavailable = summable(options.weight_of_unavailable)

    def applies(self, request: Request) -> bool:
        return bool(self._ratios)

    def weigh(self, search: Search) -> Column:
        total, incomplete = np.zeros(len(search.fleet)), search.fleet.mask_of([])
        for name, ratio in self._ratios:
            values = metric(search.fleet, name, summable)
            missing = np.isnan(values)
            if self._required and (missing & search.candidates).any():
                raise NoValidHost(f"A host does not report {name}, which MetricsWeigher requires.")
            if ratio:
                total += np.where(missing, 0, values * ratio)
                incomplete |= missing
        return np.where(incomplete & (self.multipliers(search) != 0), self._unavailable, total)
