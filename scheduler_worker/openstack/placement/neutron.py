"""The pre-filters that ask Neutron about a request's ports and networks."""

import urllib.parse
from http import HTTPStatus
from typing import Any

import os_traits
from oslo_config import cfg

from scheduler_worker.engine.prefilters.request_filters import constrain
from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.model.request import Request
from scheduler_worker.model.spec import Network
from scheduler_worker.openstack.placement.api import Placement
from scheduler_worker.openstack.placement.rest import RestService

# What nova-api puts in place of a network id.
_NOT_NETWORKS = (None, "auto", "none")


class NetworkPrefilter:
    def __init__(self, conf: cfg.ConfigOpts, placement: Placement) -> None:
        self._call = RestService(conf, "neutron", "network").call
        self._placement = placement
        self._follows_segments = conf.scheduler.query_placement_for_routed_network_aggregates

    def apply(self, request: Request) -> Request:
        """The request, kept to the hosts that can reach its networks. Raises NoValidHost."""
        for network in () if request.is_rebuild else request.networks:
            port = self._show("port", network.port_id) if network.port_id else None
            if port and port.get("binding:vnic_type") == "remote-managed":
                request = constrain(request, required=[os_traits.COMPUTE_REMOTE_MANAGED_PORTS])
            if self._follows_segments and (segments := self._segments(network, port)):
                reachable = frozenset().union(*map(self._aggregates_of, segments))
                request = constrain(request, member_of=[reachable])
        return request

    def _segments(self, network: Network, port: dict[str, Any] | None) -> set[str]:
        """A port that has an address is tied to its segment. Otherwise any of them will do."""
        network_id = port["network_id"] if port else network.network_id
        if port and port["fixed_ips"]:
            subnets = [self._show("subnet", port["fixed_ips"][0]["subnet_id"])]
        elif network_id in _NOT_NETWORKS:
            subnets = []
        else:
            query = {"network_id": network_id, "fields": "segment_id"}
            subnets = self._call("GET", "/v2.0/subnets", query=query).body["subnets"]
        return {subnet["segment_id"] for subnet in subnets if subnet.get("segment_id")}

    def _aggregates_of(self, segment_id: str) -> list[str]:
        """Neutron keeps a provider for each segment, in an aggregate with the segment's hosts."""
        aggregates = self._placement.aggregates_of(segment_id)
        if not aggregates:
            raise NoValidHost(f"Scheduling failed: network segment {segment_id} has no aggregate")
        return aggregates

    def _show(self, kind: str, identifier: str) -> dict[str, Any]:
        path = f"/v2.0/{kind}s/{urllib.parse.quote(identifier, safe='')}"
        reply = self._call("GET", path, expected=[HTTPStatus.NOT_FOUND])
        if reply.status == HTTPStatus.NOT_FOUND:
            raise NoValidHost(f"Scheduling failed: {kind} {identifier} does not exist")
        return dict(reply.body[kind])
