"""Filters on the state of the compute service."""

from scheduler_worker.engine.filters.guest_kind import GuestKind
from scheduler_worker.model.text import duration
from scheduler_worker.plugin import Filter, HostState, Mask, Request, Search

_GUEST_KIND_KEYS = ("image_architecture", "image_hypervisor_type", "image_vm_mode")


class AllHostsFilter(Filter):
    once_per_request = True

    def mask(self, search: Search) -> Mask:
        return search.candidates


class AvailabilityZoneFilter(AllHostsFilter):
    """Passes every host, because `ZoneCheck` always checks the zone. Old configs still name it."""


class ComputeFilter(Filter):
    """Passes hosts whose compute service is enabled and has reported lately.

    Callers of the classic protocol send system metadata. If that names the image's architecture,
    hypervisor type or VM mode, the host must also support those.
    """

    once_per_request = True

    def mask(self, search: Search) -> Mask:
        is_up, kind = search.fleet.is_up(search.now), _guest_kind(search.request)
        return is_up & kind.mask(search.fleet) if kind else is_up

    def requirement(self, request: Request) -> str:
        kind = _guest_kind(request)
        return "a compute service that is up and enabled" + (f", for {kind}" if kind else "")

    def why_not(self, host: HostState, search: Search) -> str:
        if not host.report.enabled:
            state = host.report.outage or "disabled"
            return f"is {state}: {host.report.disabled_reason or 'no reason given'}"
        kind = _guest_kind(search.request)
        if kind and search.fleet.is_up(search.now)[host.row]:
            return kind.why_not(host)
        return f"last reported {duration(search.now - host.reported_at)} ago"


class RetryFilter(Filter):
    """Refuses the nodes on which an earlier attempt at this build failed."""

    once_per_request = True

    def applies(self, request: Request) -> bool:
        return bool(request.tried)

    def mask(self, search: Search) -> Mask:
        return ~search.fleet.mask_of(
            node
            for host, nodename in search.request.tried
            for node in search.fleet.nodes_of(host)
            if nodename in (None, node.nodename)
        )

    def requirement(self, request: Request) -> str:
        return "a host where the build has not failed already"

    def why_not(self, host: HostState, search: Search) -> str:
        return "failed an earlier attempt at this build"


def _guest_kind(request: Request) -> GuestKind | None:
    names = tuple(map(request.system_metadata.get, _GUEST_KIND_KEYS))
    return GuestKind.named(*names) if any(names) else None
