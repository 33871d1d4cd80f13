"""Filters on the image: what a hypervisor can run, and where an image may run."""

from typing import Any

from oslo_config import cfg
from oslo_utils import versionutils

from scheduler_worker.engine.filters.guest_kind import GuestKind
from scheduler_worker.plugin import Filter, HostState, Mask, NoValidHost, Request, Search
from scheduler_worker.state.fleet.capabilities import Capability
from scheduler_worker.state.fleet.fleet import Fleet

_VERSION = "img_hv_requested_version"
_BITS = "hw_maxphysaddr_bits"
_HOST_VERSION = Capability(("hypervisor_version",))
_HOST_BITS = Capability(("cpu_info", "maxphysaddr", "bits"))


class ImagePropertiesFilter(Filter):
    """Passes hosts whose hypervisor can run the image, according to the image's properties."""

    once_per_request = True
    run_on_rebuild = True

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._default_architecture = conf.filter_scheduler.image_properties_default_architecture

    def applies(self, request: Request) -> bool:
        # As in Nova, the hypervisor version and the address bits are tested only if there is also
        # an architecture, a hypervisor type or a VM mode to test.
        may_name_any = request.image.properties or self._default_architecture
        return bool(may_name_any) and any(self._kind(request))

    def mask(self, search: Search) -> Mask:
        fleet, properties = search.fleet, search.request.image.properties
        mask = self._kind(search.request).mask(fleet)
        if properties.get(_VERSION):
            mask = mask & _of_version(fleet, str(properties[_VERSION]))
        if properties.get(_BITS):
            mask = mask & _with_address_bits(fleet, str(properties[_BITS]))
        return mask

    def requirement(self, request: Request) -> str:
        properties = request.image.properties
        others = [f"{key} {properties[key]}" for key in (_VERSION, _BITS) if properties.get(key)]
        return ", ".join([str(self._kind(request)), *others])

    def why_not(self, host: HostState, search: Search) -> str:
        kind, properties = self._kind(search.request), search.request.image.properties
        if not kind.mask(search.fleet)[host.row]:
            return kind.why_not(host)
        wanted = properties.get(_VERSION)
        if wanted and not _of_version(search.fleet, str(wanted))[host.row]:
            version = versionutils.convert_version_to_str(_HOST_VERSION.of(host))
            return f"has hypervisor version {version}, not {wanted}"
        return f"has {_HOST_BITS.of(host)} address bits, but the image needs {properties[_BITS]}"

    def _kind(self, request: Request) -> GuestKind:
        properties = request.image.properties
        return GuestKind.named(
            properties.get("hw_architecture") or self._default_architecture,
            properties.get("img_hv_type"),
            properties.get("hw_vm_mode"),
        )


def _of_version(fleet: Fleet, wanted: str) -> Mask:
    """Return the nodes whose hypervisor version satisfies `wanted`, or that report none."""
    try:
        predicate = versionutils.VersionPredicate(wanted)
    except ValueError:
        raise NoValidHost(
            f"The image's {_VERSION} is {wanted!r}, not a test such as '>=6.2, <8'."
        ) from None

    def suits(version: int | None) -> bool:
        return not version or predicate.satisfied_by(versionutils.convert_version_to_str(version))

    return _HOST_VERSION.judge(fleet, (_of_version, wanted), suits)


def _with_address_bits(fleet: Fleet, wanted: str) -> Mask:
    """Return the nodes that have enough physical address bits, or that do not say."""
    try:
        least = int(wanted)
    except ValueError:
        raise NoValidHost(f"The image's {_BITS} is {wanted!r}, not a whole number.") from None

    def suits(bits: Any) -> bool:
        return not (isinstance(bits, int) and 0 < bits < least)

    return _HOST_BITS.judge(fleet, (_with_address_bits, least), suits)


class IsolatedHostsFilter(Filter):
    """Keeps `isolated_images` on `isolated_hosts` and, by default, other images off them."""

    once_per_request = True
    run_on_rebuild = True

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        options = conf.filter_scheduler
        self._hosts = frozenset(options.isolated_hosts)
        self._images = frozenset(options.isolated_images)
        self._bars_other_images: bool = options.restrict_isolated_hosts_to_isolated_images

    def applies(self, request: Request) -> bool:
        return request.image.id in self._images or self._bars_other_images

    def mask(self, search: Search) -> Mask:
        hosts = search.fleet.categories("host", lambda node: node.host)
        isolated = hosts.judge(self._hosts, self._hosts.__contains__)
        return isolated if search.request.image.id in self._images else ~isolated

    def requirement(self, request: Request) -> str:
        return f"a host that is {'' if request.image.id in self._images else 'not '}isolated"

    def why_not(self, host: HostState, search: Search) -> str:
        if host.host in self._hosts:
            return "is kept for isolated_images"
        return "is not in isolated_hosts, and the image is isolated"
