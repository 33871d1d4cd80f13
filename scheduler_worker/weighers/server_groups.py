"""The soft policies of Nova's server groups."""

from scheduler_worker.hosts.domains import Domains
from scheduler_worker.hosts.occupancy import members_by_host
from scheduler_worker.plugin import Column, Request, Search
from scheduler_worker.weighers.base import ConfiguredWeigher


class _SoftPolicyWeigher(ConfiguredWeigher):
    sign: int

    def applies(self, request: Request) -> bool:
        return request.group is not None and request.group.policy in self.policies

    def weigh(self, search: Search) -> Column:
        assert search.request.group
        members = members_by_host(search.fleet, search.claims, search.request.group)
        return self.sign * Domains.hosts(search.fleet).spread(members)


class ServerGroupSoftAffinityWeigher(_SoftPolicyWeigher):
    policies = ("soft-affinity",)
    multiplier_key = "soft_affinity_weight_multiplier"
    sign = 1


class ServerGroupSoftAntiAffinityWeigher(_SoftPolicyWeigher):
    policies = ("soft-anti-affinity",)
    multiplier_key = "soft_anti_affinity_weight_multiplier"
    sign = -1
