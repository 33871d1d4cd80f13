"""A weigher on how busy each host's CPUs have been measured to be."""

import numpy as np

from scheduler_worker.engine.weighers.base import ConfiguredWeigher
from scheduler_worker.plugin import Column, Search


class MeasuredLoadWeigher(ConfiguredWeigher):
    """Prefers the host that will be least loaded, once it has this instance and its claims."""

    multiplier_key = "measured_load_weight_multiplier"

    def weigh(self, search: Search) -> Column:
        settings = search.fleet.settings.load
        cpus = search.cache.loads.expected_cpus(search.instance_uuid, search.request)
        loads = search.fleet.loads.with_more(cpus, settings, search.now)
        # A host whose load is unknown counts as nearly hot. If none is known, all weigh the same.
        loads[np.isnan(loads)] = settings.hot
        return -loads
