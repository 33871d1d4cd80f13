"""The cost functions that Nova had before weighers. The host of least cost wins."""

import numpy as np
from oslo_config import cfg

from scheduler_worker.model.options import is_set
from scheduler_worker.plugin import Column, Search, Weigher


class NoopCost(Weigher):
    """Gives every host the same cost."""

    name = "noop_cost_fn"

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self.multiplier = -conf.noop_cost_fn_weight

    def weigh(self, search: Search) -> Column:
        return np.ones(len(search.fleet))


class FillFirstCost(Weigher):
    """A host's cost is its free RAM, so a positive weight packs and a negative one spreads."""

    name = "compute_fill_first_cost_fn"

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        weight = conf.compute_fill_first_cost_fn_weight
        if weight is None:
            weight = 1.0 if _uses_2011_options(conf) else -1.0
        self.multiplier = -weight

    def weigh(self, search: Search) -> Column:
        return search.fleet.figures.free_ram_mb


def weigher_names(conf: cfg.ConfigOpts) -> list[str]:
    """Return `weight_classes`, or the cost functions if only least-cost options are set."""
    names: list[str] = conf.filter_scheduler.weight_classes
    if is_set(conf, "filter_scheduler", "weight_classes"):
        return names
    if _uses_2011_options(conf):
        return conf.least_cost_scheduler_cost_functions or [NoopCost.name]
    if conf.least_cost_functions or conf.compute_fill_first_cost_fn_weight is not None:
        return conf.least_cost_functions or [FillFirstCost.name]
    return names


def _uses_2011_options(conf: cfg.ConfigOpts) -> bool:
    return not conf.least_cost_functions and bool(
        conf.least_cost_scheduler_cost_functions
        or conf.scheduler.driver.endswith("LeastCostScheduler")
    )
