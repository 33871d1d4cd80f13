"""Works out a guest's NUMA topology from `hw:*` extra specs and `hw_*` image properties."""

import re
from itertools import count, takewhile
from typing import Annotated, Any

import msgspec
from oslo_utils.strutils import bool_from_string, string_to_bytes

from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.hardware import (
    MAX_CELLS,
    MAX_CPUS,
    CpuPolicy,
    EmulatorPolicy,
    GuestCell,
    GuestTopology,
    PageSize,
    ThreadPolicy,
)
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.spec import Flavor, Image
from scheduler_worker.model.value import LARGEST_FIGURE, Count

_CellCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_CELLS)]
_CPU_RANGE = re.compile(r"(\^?)\s*(\d{1,9})(?:\s*-\s*(\d{1,9}))?")
_PCPU_RESOURCE = re.compile(r"resources\d*:PCPU")
_SMT = "HW_CPU_HYPERTHREADING"
_SMT_TRAIT = re.compile(rf"trait\d*:{_SMT}")
# An image may name a looser CPU policy than the flavor's, which is ignored, but not a stricter one.
_BY_STRICTNESS = ("shared", "mixed", "dedicated")


def hw_setting(flavor: Flavor, image: Image, name: str, kind: Any) -> tuple[Any, Any]:
    """Returns the flavor's `hw:NAME` and the image's `hw_NAME` as `kind`. Either may be None."""
    by_image = _parsed_value(image.properties, f"hw_{name}", kind)
    return _parsed_value(flavor.extra_specs, f"hw:{name}", kind), by_image


def cpu_split(flavor: Flavor, image: Image) -> tuple[int, int] | None:
    """Returns how many shared and dedicated CPUs the guest needs, or None if none is pinned."""
    policy = _cpu_policy(flavor, image)
    if policy in (None, "shared"):
        return None
    pinned = flavor.vcpus if policy == "dedicated" else len(_mixed_pins(flavor, image))
    return flavor.vcpus - pinned, pinned + _isolates_emulator(flavor)


def needs_threads(flavor: Flavor, image: Image) -> bool:
    """Tells whether the guest is pinned and requires SMT. The flavor or the image may say each."""
    dedicated = "dedicated" in hw_setting(flavor, image, "cpu_policy", str)
    return dedicated and "require" in hw_setting(flavor, image, "cpu_thread_policy", str)


def topology_from_specs(flavor: Flavor, image: Image) -> GuestTopology | None:
    """Returns the topology that Nova's API would give the guest, or None if it would give none."""
    if not (flavor.extra_specs or image.properties):
        return None
    policy = _cpu_policy(flavor, image) or ("dedicated" if _asks_pcpus(flavor) else "shared")
    _refuse_ineffective_settings(flavor, image, policy)
    nodes = _from_either("numa_nodes", *hw_setting(flavor, image, "numa_nodes", _CellCount))
    page_size = _page_size(flavor, image)
    if policy == "shared" and not (nodes or page_size or flavor.extra_specs.get("hw:pmem")):
        return None
    if flavor.vcpus > MAX_CPUS:
        raise InvalidRequest(f"vcpus: a guest with NUMA cells can have at most {MAX_CPUS}")
    if policy == "mixed":
        pinned = _mixed_pins(flavor, image)
    else:
        pinned = set(range(flavor.vcpus if policy == "dedicated" else 0))
    thread_policy = "prefer" if policy == "shared" else _thread_policy(flavor, image)
    cells = (
        GuestCell(
            memory=memory,
            shared_cpus=len(vcpus - pinned),
            dedicated_cpus=len(vcpus & pinned),
            emulator_cpus=int(index == 0 and _isolates_emulator(flavor)),
            page_size=page_size,
            cpu_policy=policy,
            thread_policy=thread_policy,
        )
        for index, (vcpus, memory) in enumerate(_layout(flavor, image, nodes or 1))
    )
    return GuestTopology(tuple(cells))


def _parsed_value(source: dict[str, Any], key: str, kind: Any) -> Any:
    value = source.get(key)
    return None if value in (None, "") else parse(value, kind, key)


def _from_either(name: str, by_flavor: Any, by_image: Any) -> Any:
    if by_flavor and by_image:
        raise InvalidRequest(f"hw_{name} of the image cannot override the flavor's hw:{name}")
    return by_flavor or by_image


def _cpu_policy(flavor: Flavor, image: Image) -> CpuPolicy | None:
    by_flavor, by_image = hw_setting(flavor, image, "cpu_policy", CpuPolicy)
    if by_flavor and by_image and _BY_STRICTNESS.index(by_image) > _BY_STRICTNESS.index(by_flavor):
        raise InvalidRequest(f"hw_cpu_policy of the image is {by_image}, the flavor's {by_flavor}")
    policy: CpuPolicy | None = by_flavor or by_image
    return policy


def _asks_pcpus(flavor: Flavor) -> bool:
    specs = flavor.extra_specs
    return any(_parsed_value(specs, key, Count) for key in specs if _PCPU_RESOURCE.fullmatch(key))


def _isolates_emulator(flavor: Flavor) -> bool:
    policy = _parsed_value(flavor.extra_specs, "hw:emulator_threads_policy", EmulatorPolicy)
    return bool(policy == "isolate")


def _is_realtime(flavor: Flavor) -> bool:
    return bool_from_string(flavor.extra_specs.get("hw:cpu_realtime"))


def _refuse_ineffective_settings(flavor: Flavor, image: Image, policy: CpuPolicy) -> None:
    """A setting that the CPU policy leaves without effect is a mistake in the flavor."""
    if policy != "mixed" and flavor.extra_specs.get("hw:cpu_dedicated_mask"):
        raise InvalidRequest("hw:cpu_dedicated_mask needs hw:cpu_policy=mixed")
    needs_pins = {
        "hw:cpu_thread_policy": any(hw_setting(flavor, image, "cpu_thread_policy", ThreadPolicy)),
        "hw:emulator_threads_policy=isolate": _isolates_emulator(flavor),
        "hw:cpu_realtime": _is_realtime(flavor),
    }
    for name, is_set in needs_pins.items():
        if is_set and policy == "shared":
            raise InvalidRequest(f"{name} needs hw:cpu_policy=dedicated or mixed")


def _thread_policy(flavor: Flavor, image: Image) -> ThreadPolicy:
    by_flavor, by_image = hw_setting(flavor, image, "cpu_thread_policy", ThreadPolicy)
    if by_flavor not in (None, "prefer") and by_image not in (None, by_flavor):
        raise InvalidRequest("hw_cpu_thread_policy of the image contradicts the flavor")
    stated: ThreadPolicy | None = by_flavor or by_image
    if stated:
        return stated
    traits = [value for key, value in flavor.extra_specs.items() if _SMT_TRAIT.fullmatch(key)]
    if "forbidden" in traits:
        return "isolate"
    image_traits = _parsed_value(image.properties, "traits_required", list[str]) or ()
    return "require" if "required" in traits or _SMT in image_traits else "prefer"


def _mixed_pins(flavor: Flavor, image: Image) -> set[int]:
    """Returns the vCPUs that are pinned under the `mixed` CPU policy."""
    name = "hw:cpu_dedicated_mask"
    mask = flavor.extra_specs.get(name)
    if bool(mask) == _is_realtime(flavor):
        raise InvalidRequest(f"hw:cpu_policy=mixed needs either {name} or hw:cpu_realtime")
    every_vcpu = f"0-{flavor.vcpus - 1}"
    if not mask:
        name = "hw:cpu_realtime_mask"
        by_flavor, by_image = hw_setting(flavor, image, "cpu_realtime_mask", str)
        mask = by_image or by_flavor or every_vcpu
    pinned = parse_cpu_set(f"{every_vcpu},{mask}" if mask.lstrip().startswith("^") else mask, name)
    if not pinned or max(pinned) >= flavor.vcpus:
        raise InvalidRequest(f"{name} must name some of the vCPUs {every_vcpu}, and no others")
    return pinned


def parse_cpu_set(text: str, name: str) -> set[int]:
    """Reads a list like `0-7,^2,12`, in which `^` excludes. `name` is for the error message."""
    included = excluded = 0
    for entry in filter(None, map(str.strip, text.split(","))):
        match = _CPU_RANGE.fullmatch(entry)
        if not match or not int(match[2]) <= int(match[3] or match[2]) < MAX_CPUS:
            raise InvalidRequest(f"{name}: {entry!r} is not a CPU number or a range of them")
        bits = (2 << int(match[3] or match[2])) - (1 << int(match[2]))
        if match[1]:
            excluded |= bits
        else:
            included |= bits
    included &= ~excluded
    return {cpu for cpu in range(included.bit_length()) if included >> cpu & 1}


def _page_size(flavor: Flavor, image: Image) -> PageSize | None:
    by_flavor, by_image = hw_setting(flavor, image, "mem_page_size", str | int)
    if by_image and by_flavor not in ("large", "any"):
        raise InvalidRequest("hw_mem_page_size of an image needs hw:mem_page_size=large or any")
    size: Any = by_image or by_flavor
    if size in (None, "small", "large", "any"):
        named: PageSize | None = size
        return named
    try:
        kib = int(size) if str(size).isdigit() else int(string_to_bytes(size)) // 1024
    except (ValueError, TypeError, OverflowError):
        kib = 0
    if not 0 < kib <= LARGEST_FIGURE:
        raise InvalidRequest(f"hw:mem_page_size: {size!r} is not small, large, any or a size")
    return kib


def _layout(flavor: Flavor, image: Image, nodes: int) -> list[tuple[set[int], int]]:
    """Returns the vCPUs and the memory of each guest cell."""
    cpu_lists = _per_cell(flavor, image, "numa_cpus")
    memories = [parse(size, Count, "hw:numa_mem") for size in _per_cell(flavor, image, "numa_mem")]
    if not cpu_lists and not memories:
        if flavor.vcpus % nodes or flavor.memory_mb % nodes:
            raise InvalidRequest(f"hw:numa_nodes: vCPUs and memory do not divide by {nodes}")
        each = flavor.vcpus // nodes
        memory = flavor.memory_mb // nodes
        return [(set(range(i * each, (i + 1) * each)), memory) for i in range(nodes)]
    if not len(cpu_lists) == len(memories) == nodes:
        raise InvalidRequest(f"hw:numa_cpus and hw:numa_mem must each describe {nodes} cells")
    vcpus = [
        parse_cpu_set(cpus, "hw:numa_cpus")
        if isinstance(cpus, str)
        else parse(cpus, set[int], "hw_numa_cpus")
        for cpus in cpu_lists
    ]
    if sorted(cpu for cpus in vcpus for cpu in cpus) != list(range(flavor.vcpus)):
        raise InvalidRequest("hw:numa_cpus must put each of the flavor's vCPUs in exactly one cell")
    if sum(memories) != flavor.memory_mb:
        raise InvalidRequest(f"hw:numa_mem must add up to the flavor's {flavor.memory_mb} MiB")
    return list(zip(vcpus, memories, strict=True))


def _per_cell(flavor: Flavor, image: Image, name: str) -> list[Any]:
    """Returns the values of `NAME.0`, `NAME.1` and so on. An image may give them as one list."""

    def numbered(source: dict[str, Any], prefix: str) -> list[Any]:
        keys = (f"{prefix}{name}.{index}" for index in count())
        return [source[key] for key in takewhile(source.__contains__, keys)]

    by_image = _parsed_value(image.properties, f"hw_{name}", list) or numbered(
        image.properties, "hw_"
    )
    return _from_either(name, numbered(flavor.extra_specs, "hw:"), by_image) or []
