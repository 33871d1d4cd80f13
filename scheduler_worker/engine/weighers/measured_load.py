"""A weigher on how busy each host's CPUs have been measured to be."""

import numpy as np

from scheduler_worker.engine.weighers.base import ConfiguredWeigher
from scheduler_worker.plugin import Column, Search

# The multiplier must outweigh free RAM, vCPUs and disk together, and so would outweigh a soft
# server group too. For a member of one, it is cut to this share.
_SHARE_BESIDE_SOFT_POLICY = 0.05


class MeasuredLoadWeigher(ConfiguredWeigher):
    """Prefers the host that will be least loaded, once it has this instance and its claims."""

    multiplier_key = "measured_load_weight_multiplier"

    def multipliers(self, search: Search) -> Column | float:
        group, multipliers = search.request.group, super().multipliers(search)
        is_soft = group is not None and group.policy.is_soft
        return multipliers * _SHARE_BESIDE_SOFT_POLICY if is_soft else multipliers

    def weigh(self, search: Search) -> Column:
        loads, settings = search.fleet.loads, search.fleet.settings.load
        cpus = search.cache.loads.expected_cpus(search.instance_uuid, search.request)
        # A host whose load is unknown counts as nearly hot. If none is known, all weigh the same.
        return -np.where(loads.are_known(settings, search.now), loads.with_more(cpus), settings.hot)
