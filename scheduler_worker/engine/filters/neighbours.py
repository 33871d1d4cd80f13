"""Filters on which instances a host already runs, and on which network it is in."""

import ipaddress

import numpy as np

from scheduler_worker.plugin import Filter, HostState, Mask, NoValidHost, Request, Search
from scheduler_worker.state.fleet.fleet import Change

_LOW_HALF = 2**64 - 1


class NamedInstancesFilter(Filter):
    """The base of the filters whose scheduler hint names other instances.

    Those instances count even if they are on nodes that the request itself cannot use.
    """

    once_per_request = True
    looks_across_nodes = True

    def applies(self, request: Request) -> bool:
        return any(self._named(request))

    def _named(self, request: Request) -> tuple[str, ...]:
        return request.hints.get(self.hints[0], ())


class SameHostFilter(NamedInstancesFilter):
    hints = ("same_host",)

    def mask(self, search: Search) -> Mask:
        return search.fleet.beside(self._named(search.request))

    def requirement(self, request: Request) -> str:
        return "the host of an instance in the same_host hint"

    def why_not(self, host: HostState, search: Search) -> str:
        return "runs no instance in the same_host hint"


class DifferentHostFilter(NamedInstancesFilter):
    hints = ("different_host",)

    def mask(self, search: Search) -> Mask:
        return ~search.fleet.beside(self._named(search.request))

    def requirement(self, request: Request) -> str:
        return "a host with no instance in the different_host hint"

    def why_not(self, host: HostState, search: Search) -> str:
        present = (
            uuid
            for uuid in self._named(search.request)
            if any(node.host == host.host for node in search.fleet.locate(uuid))
        )
        return f"runs {', '.join(present)}"


class SimpleCIDRAffinityFilter(Filter):
    """Passes hosts whose IP address is in the network that the two hints give."""

    hints = ("build_near_host_ip", "cidr")
    once_per_request = True

    def applies(self, request: Request) -> bool:
        return bool(request.hint("build_near_host_ip"))

    def mask(self, search: Search) -> Mask:
        network = _network(search.request)
        version, high, low = search.fleet.derive(_address, _address, dtype=np.uint64, width=3)
        high_bits, low_bits = _halves(int(network.netmask))
        high_start, low_start = _halves(int(network.network_address))
        is_inside = (high & high_bits == high_start) & (low & low_bits == low_start)
        return np.asarray(is_inside & (version == network.version))

    def requirement(self, request: Request) -> str:
        return f"a host in {_network(request)}"

    def why_not(self, host: HostState, search: Search) -> str:
        return f"has host_ip {host.host_ip or 'unset'}, which is not in {_network(search.request)}"


def _network(request: Request) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    prefix = (request.hint("cidr") or "24").removeprefix("/")
    text = f"{request.hint('build_near_host_ip')}/{prefix}"
    try:
        return ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise NoValidHost(
            f"The hints build_near_host_ip and cidr give {text!r}, which is not a network."
        ) from None


def _address(node: HostState) -> tuple[int, int, int]:
    """Return the IP version and the two 64-bit halves of the address, or zeros if it has none."""
    try:
        address = ipaddress.ip_address(node.host_ip or "")
    except ValueError:
        return 0, 0, 0
    return address.version, *_halves(int(address))


def _halves(number: int) -> tuple[int, int]:
    return number >> 64, number & _LOW_HALF


class TypeAffinityFilter(Filter):
    """Refuses hosts that run another flavor. An instance with no reported flavor is ignored."""

    once_per_request = True

    def mask(self, search: Search) -> Mask:
        flavors = search.fleet.categories(_flavors, _flavors, Change.USAGE)
        return flavors.among([frozenset(), frozenset([search.request.flavor.id])])

    def requirement(self, request: Request) -> str:
        return "a host with no instance of another flavor"

    def why_not(self, host: HostState, search: Search) -> str:
        others = sorted(map(str, _flavors(host) - {search.request.flavor.id}))
        return f"runs instances of flavor {', '.join(others)}"


def _flavors(node: HostState) -> frozenset[str | None]:
    return frozenset(instance.flavor_id for instance in node.instances.values()) - {None}
