"""Works out the resource classes and traits that a flavor and an image demand of a node.

This follows Nova's `ResourceRequest`. A "group" here is a request group of Placement, such as the
one that the extra specs `resources1:...` and `trait1:...` make, and not a server group.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import os_resource_classes
from oslo_utils import strutils

from scheduler_worker.model.numa_specs import cpu_split
from scheduler_worker.model.report import DISK_GB, MEMORY_MB, PCPU, VCPU
from scheduler_worker.model.spec import Demand, Flavor, GranularDemand, Image, ResourceGroup
from scheduler_worker.model.value import LARGEST_FIGURE

GROUP_PREFIXES = ("resources", "trait")
_GROUP_SPEC = re.compile(r"(resources|trait)([a-zA-Z0-9_-]{1,64})?:(.*)")
_STANDARD_CLASSES = frozenset(os_resource_classes.STANDARDS)
_HYPERTHREADING = "HW_CPU_HYPERTHREADING"

# This gives the trait that each value of a setting requires. An image spells `hw:x` as `hw_x`.
_TRAITS_BY_SETTING = {
    "os:secure_boot": {"required": "COMPUTE_SECURITY_UEFI_SECURE_BOOT"},
    "hw:pci_numa_affinity_policy": {"socket": "COMPUTE_SOCKET_PCI_NUMA_AFFINITY"},
    "hw:maxphysaddr_mode": {
        "passthrough": "COMPUTE_ADDRESS_SPACE_PASSTHROUGH",
        "emulate": "COMPUTE_ADDRESS_SPACE_EMULATED",
    },
    "hw:tpm_version": {"1.2": "COMPUTE_SECURITY_TPM_1_2", "2.0": "COMPUTE_SECURITY_TPM_2_0"},
}


@dataclasses.dataclass
class _Group:
    resources: dict[str, int] = dataclasses.field(default_factory=dict)
    required: set[str] = dataclasses.field(default_factory=set)
    forbidden: set[str] = dataclasses.field(default_factory=set)


def request_groups(
    flavor: Flavor,
    image: Image,
    is_bfv: bool,
    others: Sequence[ResourceGroup],
    pinning: bool = True,
) -> tuple[ResourceGroup, ...]:
    """Returns the unsuffixed group, then the flavor's suffixed ones, then the `others`.

    `others` are the groups that do not come from the flavor, such as those of ports. If `pinning`
    is false, dedicated CPUs are asked for as VCPU.
    """
    groups = _groups_in(flavor.extra_specs)
    main = groups[""]
    main.required.update(_image_traits(image))
    if pinning:
        _add_cpu_policy(main, flavor, image)

    named = {name for group in groups.values() for name in group.resources}
    named.update(name for group in others for name in group.resources)
    # Swap is in MiB, and is rounded up to whole GiB.
    disk = flavor.local_gb(is_bfv) + -(-flavor.swap // 1024)
    defaults = {
        VCPU: 0 if PCPU in named else flavor.vcpus,
        MEMORY_MB: flavor.memory_mb,
        DISK_GB: disk,
    }
    main.resources |= {name: amount for name, amount in defaults.items() if name not in named}
    if flavor.extra_specs or image.properties:
        _add_features(main, flavor, image)

    own = (
        ResourceGroup(
            suffix,
            {name: amount for name, amount in group.resources.items() if amount},
            frozenset(group.required),
            frozenset(group.forbidden),
        )
        for suffix, group in groups.items()
    )
    return (
        *(group for group in own if group != ResourceGroup(group.suffix) or not group.suffix),
        *others,
    )


def flatten(granular: GranularDemand, unpinned: Iterable[ResourceGroup] | None) -> Demand:
    """Sums the needs of all the groups, as if the node's own provider had to meet them.

    `unpinned` has the groups to use instead on a node that has no PCPU inventory.
    """
    groups = granular.groups
    return Demand(
        resources=_total(groups),
        resources_without_pcpu=None if unpinned is None else _total(unpinned),
        required_traits=granular.root_required.union(*(each.required_traits for each in groups)),
        forbidden_traits=granular.root_forbidden.union(*(each.forbidden_traits for each in groups)),
        member_of=groups[0].member_of,
        not_member_of=groups[0].not_member_of,
    )


def named_traits(flavor: Flavor, image: Image) -> set[str]:
    """Returns the unsuffixed group's traits that the flavor or the image requires by name.

    Traits that a setting such as `hw:tpm_version` only implies are left out.
    """
    return _groups_in(flavor.extra_specs)[""].required.union(_image_traits(image))


def _image_traits(image: Image) -> Iterable[str]:
    return image.properties.get("traits_required") or ()


def is_dedicated(flavor: Flavor, image: Image) -> bool:
    """Tells whether the CPU policy pins every vCPU."""
    split = cpu_split(flavor, image)
    return split is not None and split[0] == 0


def setting(name: str, flavor: Flavor, image: Image) -> str | None:
    """Returns a guest setting such as `hw:tpm_model`, from the flavor or else the image."""
    value = flavor.extra_specs.get(name) or image.properties.get(name.replace(":", "_"))
    return None if value is None else str(value)


def why_ignored(key: str, value: str) -> str | None:
    """Returns why a `trait:` or `resources:` extra spec is ignored, or None if it is valid."""
    kind, _, name = match.groups() if (match := _GROUP_SPEC.fullmatch(key)) else ("", "", "")
    if kind == "trait" and value not in ("required", "forbidden"):
        return "a trait is required or forbidden"
    if kind == "resources" and not (name in _STANDARD_CLASSES or name.startswith("CUSTOM_")):
        return "a resource class is a standard one or CUSTOM_NAME, in capitals"
    if kind == "resources" and _amount(value) is None:
        return "an amount is a whole number"
    return None


def _total(groups: Iterable[ResourceGroup]) -> dict[str, int]:
    total: dict[str, int] = {}
    for group in groups:
        for name, amount in group.resources.items():
            total[name] = total.get(name, 0) + amount
    return total


def _groups_in(extra_specs: dict[str, str]) -> dict[str, _Group]:
    """Returns the extra specs' groups by suffix. Like Nova, it ignores specs that are invalid."""
    groups = {"": _Group()}
    for key, value in extra_specs.items():
        if key.startswith(GROUP_PREFIXES) and (match := _GROUP_SPEC.fullmatch(key)):
            kind, suffix, name = match.groups("")
            group = groups.setdefault(suffix, _Group())
            if why_ignored(key, value):
                continue
            if kind == "resources":
                group.resources[name] = _amount(value) or 0
            else:
                (group.required if value == "required" else group.forbidden).add(name)
    return groups


def _amount(text: str) -> int | None:
    try:
        amount = int(text)
    except ValueError:
        return None
    return min(amount, LARGEST_FIGURE) if amount >= 0 else None


def _add_cpu_policy(group: _Group, flavor: Flavor, image: Image) -> None:
    if split := cpu_split(flavor, image):
        shared, group.resources[PCPU] = split
        if shared:
            group.resources[VCPU] = shared
    policy = setting("hw:cpu_thread_policy", flavor, image)
    if policy in ("isolate", "require"):
        (group.forbidden if policy == "isolate" else group.required).add(_HYPERTHREADING)


def _add_features(group: _Group, flavor: Flavor, image: Image) -> None:
    """Adds the traits and resources that guest features imply in the latest release of Nova.

    `engine/prefilters/releases.py` knows which of those traits an older Nova would not ask for.
    """
    for name, traits in _TRAITS_BY_SETTING.items():
        if trait := traits.get(setting(name, flavor, image) or ""):
            group.required.add(trait)
    if setting("hw:tpm_version", flavor, image):
        is_crb = setting("hw:tpm_model", flavor, image) == "tpm-crb"
        group.required.add(f"COMPUTE_SECURITY_TPM_{'CRB' if is_crb else 'TIS'}")
    if image.properties.get("hw_firmware_type") == "uefi" and strutils.bool_from_string(
        image.properties.get("hw_firmware_stateless")
    ):
        group.required.add("COMPUTE_SECURITY_STATELESS_FIRMWARE")

    if strutils.bool_from_string(setting("hw:mem_encryption", flavor, image)):
        model = setting("hw:mem_encryption_model", flavor, image) or "amd-sev"
        group.resources["MEM_ENCRYPTION_CONTEXT"] = 1
        group.required.add("HW_CPU_X86_" + model.upper().replace("-", "_"))
    labels = filter(None, map(str.strip, flavor.extra_specs.get("hw:pmem", "").split(",")))
    group.resources |= Counter(
        os_resource_classes.normalize_name(f"PMEM_NAMESPACE_{label}") for label in labels
    )
