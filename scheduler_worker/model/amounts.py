"""Amounts of resources, in the units in which people speak of them."""

import math
from collections.abc import Mapping

from scheduler_worker.model.report import DISK_GB, MEMORY_MB, PCPU, VCPU
from scheduler_worker.model.text import counted

_IN_ORDER = VCPU, PCPU, MEMORY_MB, DISK_GB


def exact_size(megabytes: float) -> str:
    """Gives a size in GiB if that takes no rounding, and otherwise in MiB."""
    if megabytes < 1024 or megabytes % 512:
        return f"{math.ceil(megabytes)} MiB"
    return f"{megabytes / 1024:,.12g} GiB"


def size_rounded_down(megabytes: float) -> str:
    """This is for what is free, so that too little never reads as enough."""
    if megabytes < 1024:
        return f"{math.floor(max(megabytes, 0))} MiB"
    return f"{math.floor(megabytes * 10 / 1024) / 10:,.12g} GiB"


def needed(resource: str, amount: int) -> str:
    """Words such as "96 GiB of RAM". They are exact."""
    if resource == MEMORY_MB:
        return f"{exact_size(amount)} of RAM"
    if resource == DISK_GB:
        return f"{amount:,} GiB of disk"
    if noun := {VCPU: "vCPU", PCPU: "dedicated CPU"}.get(resource):
        return counted(amount, noun)
    return f"{amount} {resource}"


def available(resource: str, amount: float) -> str:
    """Words to stand beside those of `needed`, such as "47.5 GiB". They round down."""
    if resource == MEMORY_MB:
        return size_rounded_down(amount)
    return f"{math.floor(amount):,}{' GiB' if resource == DISK_GB else ''}"


def more_than(resource: str, most: float) -> str:
    """Words to follow "no host has", such as "more than 64 GiB" or "any"."""
    if most < 1:
        return "any"
    # The words would be untrue of a size that was rounded down.
    limit = exact_size(math.floor(most)) if resource == MEMORY_MB else available(resource, most)
    return f"more than {limit}"


def all_needed(amounts: Mapping[str, int]) -> str:
    """Words such as "4 vCPUs, 8 GiB of RAM, 1 VGPU"."""
    resources = *_IN_ORDER, *sorted(amounts.keys() - set(_IN_ORDER))
    return ", ".join(needed(each, amounts[each]) for each in resources if amounts.get(each))
