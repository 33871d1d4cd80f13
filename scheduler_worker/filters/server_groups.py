"""The hard policies of Nova's server groups."""

import numpy as np

from scheduler_worker.filters.base import CountingFilter, SteeringFilter
from scheduler_worker.hosts.domains import Domains
from scheduler_worker.hosts.occupancy import members_by_host
from scheduler_worker.plugin import Column, Filter, Mask, Request, Search


class _GroupFilter(Filter):
    def applies(self, request: Request) -> bool:
        return request.group is not None and request.group.policy in self.policies

    def requirement(self, request: Request) -> str:
        assert request.group
        return f"the {request.group.policy} of server group {request.group.id}"


class ServerGroupAntiAffinityFilter(_GroupFilter, CountingFilter):
    policies = ("anti-affinity",)

    def capacity(self, search: Search) -> Column:
        group = search.request.group
        assert group
        members = members_by_host(search.fleet, search.claims, group)
        room = np.maximum(
            group.max_server_per_host - Domains.hosts(search.fleet).spread(members), 0
        )
        # An instance never stands in its own way, as in a resize in place.
        for node in search.fleet.holding(search.instance_uuid):
            room[node.row] = max(room[node.row], 1)
        return room


class ServerGroupAffinityFilter(_GroupFilter, SteeringFilter):
    policies = ("affinity",)

    def mask(self, search: Search) -> Mask:
        assert search.request.group
        members = members_by_host(search.fleet, search.claims, search.request.group)
        return Domains.hosts(search.fleet).spread(members) > 0 if members else search.candidates

    def dead_ends(self, search: Search, room: Column) -> Mask | None:
        assert search.request.group
        if members_by_host(search.fleet, search.claims, search.request.group):
            return None
        hosts = Domains.hosts(search.fleet)
        too_small = hosts.pool(room) < len(search.request.instance_uuids)
        return too_small | (hosts.spread({search.picks[0].host: 1}) > 0)
