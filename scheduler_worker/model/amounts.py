"""Amounts of resources, in the units in which people speak of them."""

import math
from collections.abc import Mapping

from scheduler_worker.model.report import DISK_GB, MEMORY_MB, PCPU, VCPU
from scheduler_worker.model.text import counted

_IN_ORDER = VCPU, PCPU, MEMORY_MB, DISK_GB


def needed(resource: str, amount: int) -> str:
    """Words such as "96 GiB of RAM". They are exact."""
    if resource == MEMORY_MB:
        is_round = amount >= 1024 and amount % 512 == 0
        return f"{amount / 1024:,.12g} GiB of RAM" if is_round else f"{amount} MiB of RAM"
    if resource == DISK_GB:
        return f"{amount:,} GiB of disk"
    if noun := {VCPU: "vCPU", PCPU: "dedicated CPU"}.get(resource):
        return counted(amount, noun)
    return f"{amount} {resource}"


def available(resource: str, amount: float) -> str:
    """Words to follow those of `needed`. They round down, so too little never reads as enough."""
    if resource == MEMORY_MB and amount >= 1024:
        return f"{math.floor(amount * 10 / 1024) / 10:,.12g} GiB"
    unit = {MEMORY_MB: " MiB", DISK_GB: " GiB"}.get(resource, "")
    return f"{math.floor(amount):,}{unit}"


def all_needed(amounts: Mapping[str, int]) -> str:
    """Words such as "4 vCPUs, 8 GiB of RAM, 1 VGPU"."""
    resources = *_IN_ORDER, *sorted(amounts.keys() - set(_IN_ORDER))
    return ", ".join(needed(each, amounts[each]) for each in resources if amounts.get(each))
