"""Weighers on how busy a host is, and how well its builds go."""

from oslo_config import cfg

from scheduler_worker.plugin import Column, Search
from scheduler_worker.weighers.base import ConfiguredWeigher


class IoOpsWeigher(ConfiguredWeigher):
    multiplier_key = "io_ops_weight_multiplier"
    minval = 0

    def weigh(self, search: Search) -> Column:
        return search.fleet.figures.num_io_ops


class NumInstancesWeigher(ConfiguredWeigher):
    multiplier_key = "num_instances_weight_multiplier"

    def weigh(self, search: Search) -> Column:
        return search.fleet.figures.num_instances


class BuildFailureWeigher(ConfiguredWeigher):
    multiplier_key = "build_failure_weight_multiplier"

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        super().__init__(conf)
        self._expiry: float = conf.filter_scheduler.build_failure_expiry

    def multipliers(self, search: Search) -> Column | float:
        # The option is the size of a penalty.
        return -super().multipliers(search)

    def weigh(self, search: Search) -> Column:
        figures = search.fleet.figures
        if not self._expiry:
            return figures.failed_builds
        return figures.failed_builds * (figures.failed_at > search.now - self._expiry)
