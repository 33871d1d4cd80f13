"""A best-fit weigher, which fills the fullest rack first, and in it the fullest host."""

import numpy as np
from numpy.typing import NDArray

from scheduler_worker.model.report import DISK_GB, MEMORY_MB, VCPU
from scheduler_worker.plugin import Column, Search, Weigher
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.topology.domains import RACK_KEY, Domains

RESOURCES = (VCPU, MEMORY_MB, DISK_GB)


class PackingWeigher(Weigher):
    """Prefers the rack with the lowest total of `scores`, and in it the host with the lowest."""

    def weigh(self, search: Search) -> Column:
        fleet = search.fleet
        free = free_resources(fleet) * fleet.is_up(search.now)
        demand = np.array([search.request.demand.resources.get(each, 0) for each in RESOURCES])
        hosts = scores(free, demand)
        racks = Domains.by_metadata(fleet, RACK_KEY, or_host=True)
        # The totals are rounded, so that equal racks tie in whatever order their hosts were added.
        order = np.lexsort((racks.name_rank, racks.totals(hosts).round(12)))
        rack_ranks = np.argsort(order).astype(np.float64)
        # A host's score is below the number of resources, so it never outweighs its rack's rank.
        return -(racks.gather(rack_ranks, np.minimum) + hosts / len(RESOURCES))


def free_resources(fleet: Fleet) -> NDArray[np.float64]:
    """Return what is free, with overcommit, by resource and node. An unreported amount is 0."""
    free = np.array([fleet.resource_usage(resource).free for resource in RESOURCES])
    return np.where(np.isfinite(free) & (free > 0), free, 0.0)


def scores(free: NDArray[np.float64], demand: Column) -> Column:
    """Return each node's share of the cloud's free resources, as a weighted sum over resources.

    The more of the cloud's free supply of a resource the request needs, the less it counts.
    """
    in_cloud = free.sum(axis=1)
    counted = in_cloud > 0
    scarcity = demand[counted] / in_cloud[counted]
    if not scarcity.any():
        scarcity = np.ones(len(scarcity))
    factors = (1 - scarcity / scarcity.sum()) / in_cloud[counted]
    by_node: Column = (factors[:, None] * free[counted]).sum(axis=0)
    return by_node
