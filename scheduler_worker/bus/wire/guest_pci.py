"""Reads a guest's PCI requests, either as a caller sent them or from the flavor's aliases."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from scheduler_worker.bus.wire.guest_numa import unpack
from scheduler_worker.bus.wire.host_hardware import PciValue, pci_properties
from scheduler_worker.bus.wire.objects import fields
from scheduler_worker.model.errors import ConfigError, InvalidRequest, OptionFault
from scheduler_worker.model.hardware import PciPolicy, PciRequest
from scheduler_worker.model.numa_specs import hw_setting
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.spec import Flavor, Image
from scheduler_worker.model.value import Count, Name, Value

# This maps each alias name to a request for one such device.
PciAliases = Mapping[str, PciRequest]

MAX_PCI_REQUESTS = 256

_ALIAS_SPEC = "pci_passthrough:alias"
_HexId = Annotated[str, msgspec.Meta(pattern="^[0-9a-fA-F]{4}$")]
_Requests = Annotated[list[dict[str, Any]], msgspec.Meta(max_length=MAX_PCI_REQUESTS)]


class _Request(Value, frozen=True):
    count: Count
    spec: list[dict[str, PciValue]]
    numa_policy: PciPolicy | None = None


class _Alias(Value, frozen=True, forbid_unknown_fields=True):
    name: Name
    vendor_id: _HexId | None = None
    product_id: _HexId | None = None
    device_type: Literal["type-PCI", "type-PF", "type-VF"] | None = None
    numa_policy: PciPolicy = "legacy"
    live_migratable: str | None = None
    capability_type: Literal["pci"] = "pci"
    resource_class: str | None = None
    traits: str | None = None


def read_pci_requests(value: Any) -> tuple[PciRequest, ...]:
    given = unpack(value, "pci_requests")
    if isinstance(given, dict):
        given = given.get("requests")
    if not given:
        return ()
    items = parse(given, _Requests, "pci_requests")
    requests = [parse(fields(item), _Request, "pci_requests") for item in items]
    return tuple(
        PciRequest(each.count, tuple(map(pci_properties, each.spec)), each.numa_policy or "legacy")
        for each in requests
        if each.count
    )


def _bad_alias(problem: str) -> ConfigError:
    return ConfigError(OptionFault("pci", "alias", problem, separator=" "))


def parse_pci_aliases(lines: Iterable[str]) -> PciAliases:
    """Reads `[pci] alias`. Lines with the same name are alternatives."""
    aliases: dict[str, PciRequest] = {}
    for line in lines:
        try:
            alias = msgspec.json.decode(line, type=_Alias)
        except msgspec.DecodeError as error:
            raise _bad_alias(f"{line}: {error}") from None
        if not ((alias.vendor_id and alias.product_id) or alias.resource_class):
            raise _bad_alias(f"{line}: needs vendor_id and product_id")
        wanted = {
            "vendor_id": alias.vendor_id,
            "product_id": alias.product_id,
            "dev_type": alias.device_type,
            "live_migratable": alias.live_migratable,
        }
        spec = pci_properties({name: value for name, value in wanted.items() if value})
        known = aliases.get(alias.name.strip(), PciRequest(1, (), alias.numa_policy))
        if known.numa_policy != alias.numa_policy:
            raise _bad_alias(f"{alias.name} has two different values of numa_policy")
        aliases[alias.name.strip()] = replace(known, specs=(*known.specs, spec))
    return aliases


def requests_from_aliases(
    flavor: Flavor, image: Image, aliases: PciAliases
) -> tuple[PciRequest, ...]:
    """Reads `pci_passthrough:alias`, which is a list like `gpu:1, nic:2`."""
    entries = flavor.extra_specs.get(_ALIAS_SPEC)
    if not entries:
        return ()
    if entries.count(",") >= MAX_PCI_REQUESTS:
        raise InvalidRequest(f"{_ALIAS_SPEC} has more than {MAX_PCI_REQUESTS} entries")
    by_flavor, by_image = hw_setting(flavor, image, "pci_numa_affinity_policy", PciPolicy)
    if by_flavor and by_image and by_flavor != by_image:
        raise InvalidRequest("hw_pci_numa_affinity_policy of the image contradicts the flavor")
    requests = []
    for entry in entries.split(","):
        name, _, count = map(str.strip, entry.partition(":"))
        if name not in aliases:
            raise InvalidRequest(f"{_ALIAS_SPEC}: [pci] alias does not define {name!r}")
        if not count.isdecimal():
            raise InvalidRequest(f"{_ALIAS_SPEC}: {name} needs a count, like {name}:1")
        alias = aliases[name]
        policy = by_flavor or by_image or alias.numa_policy
        requests.append(PciRequest(parse(count, Count, _ALIAS_SPEC), alias.specs, policy))
    return tuple(request for request in requests if request.count)
