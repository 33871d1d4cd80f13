"""The agent's options, parsed and checked against the machine."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import os_traits
from oslo_config import cfg
from oslo_utils.strutils import string_to_bytes

from scheduler_worker.cmd.agent.bindings import HAS_LIBVIRT
from scheduler_worker.cmd.agent.machine import Machine
from scheduler_worker.model.errors import ConfigError, InvalidRequest, OptionFault
from scheduler_worker.model.numa_specs import parse_cpu_set
from scheduler_worker.model.options import is_set
from scheduler_worker.model.value import Value

T = TypeVar("T")


class AgentSettings(Value, frozen=True):
    host: str
    host_ip: str | None = None
    disabled_reason: str | None = None
    # The URI is None if the agent does not use libvirt.
    libvirt_uri: str | None = None
    # The agent cannot read libvirt, and nobody has said that the host has no guests of libvirt's.
    assumes_no_libvirt: bool = False
    instances_path: Path = Path("/")
    # None stands for every CPU that is online.
    shared_cpus: frozenset[int] | None = None
    dedicated_cpus: frozenset[int] = frozenset()
    reserved_cpus: int = 0
    reserved_memory_mb: int = 0
    reserved_disk_mb: int = 0
    # The keys are pairs of a host cell and a page size in KiB.
    reserved_pages: dict[tuple[int, int], int] = {}
    # This has the allocation ratios that the config sets, by option name. The workers use their own
    # defaults for the others.
    ratios: dict[str, float] = {}
    traits: frozenset[str] = frozenset()
    labels: dict[str, str] = {}
    poll_interval: float = 5
    report_interval: float = 60
    # Load is averaged over so many seconds.
    average_over: float = 300


def read_settings(conf: cfg.ConfigOpts, machine: Machine | None = None) -> AgentSettings:
    """Returns the settings, or raises one ConfigError that lists every fault.

    Without a `machine`, the checks that depend on the host are skipped.
    """
    faults: list[OptionFault] = []

    def checked(section: str, name: str, parse: Callable[[], T], fallback: T) -> T:
        try:
            return parse()
        except ValueError as error:
            faults.append(OptionFault(section, name, str(error)))
            return fallback

    def cpu_set(name: str) -> frozenset[int]:
        return checked("compute", name, lambda: _cpus(conf.compute[name], machine), frozenset())

    shared, dedicated = cpu_set("cpu_shared_set"), cpu_set("cpu_dedicated_set")
    if both := shared & dedicated:
        problem = f"and cpu_dedicated_set both have {sorted(both)}"
        faults.append(OptionFault("compute", "cpu_shared_set", problem, separator=" "))
    settings = AgentSettings(
        host=conf.host,
        host_ip=conf.my_ip or None,
        disabled_reason=conf.agent.disabled_reason or None,
        libvirt_uri=checked(
            "agent", "use_libvirt", lambda: _libvirt_uri(conf, machine) if machine else None, None
        ),
        assumes_no_libvirt=conf.agent.use_libvirt is None and not HAS_LIBVIRT,
        instances_path=Path(conf.instances_path),
        shared_cpus=shared if shared or dedicated else None,
        dedicated_cpus=dedicated,
        reserved_cpus=conf.reserved_host_cpus,
        reserved_memory_mb=conf.reserved_host_memory_mb,
        reserved_disk_mb=conf.reserved_host_disk_mb,
        reserved_pages=checked(
            "DEFAULT",
            "reserved_huge_pages",
            lambda: dict(_reservation(line, machine) for line in conf.reserved_huge_pages if line),
            {},
        ),
        ratios=_ratios(conf),
        traits=checked("agent", "traits", lambda: _traits(conf.agent.traits), frozenset()),
        labels=conf.agent.labels,
        poll_interval=conf.agent.poll_interval,
        report_interval=conf.agent.report_interval,
        average_over=conf.load.average_over,
    )
    if faults:
        raise ConfigError(*faults)
    return settings


def libvirt_is_unread(sign: str) -> str:
    """Says why the agent does not report a host whose guests it would overlook."""
    return (
        f"this host has libvirt ({sign}), but libvirt-python is not installed, so its guests "
        "would not be counted. Install scheduler-worker[libvirt] and restart the agent or, if the "
        "host runs no libvirt guests, set [agent] use_libvirt = false"
    )


def _libvirt_uri(conf: cfg.ConfigOpts, machine: Machine) -> str | None:
    if conf.agent.use_libvirt is False:
        return None
    if HAS_LIBVIRT:
        return str(conf.libvirt.connection_uri or "qemu:///system")
    if conf.agent.use_libvirt:
        raise ValueError("libvirt-python is not installed")
    if machine.sign_of_libvirt:
        raise ValueError(libvirt_is_unread(f"{machine.sign_of_libvirt} exists"))
    if conf.libvirt.connection_uri and is_set(conf, "libvirt", "connection_uri"):
        raise ValueError(libvirt_is_unread("[libvirt] connection_uri is set"))
    return None


def _cpus(text: str | None, machine: Machine | None) -> frozenset[int]:
    try:
        cpus = frozenset(parse_cpu_set(text or "", "CPUs"))
    except InvalidRequest:
        raise ValueError(f"{text!r} is not a list like 0-7,^2,12") from None
    if text and not cpus:
        raise ValueError(f"{text!r} leaves no CPU")
    if machine and (absent := cpus - machine.cpus):
        raise ValueError(f"CPU {min(absent)} is not online")
    return cpus


def _reservation(line: str, machine: Machine | None) -> tuple[tuple[int, int], int]:
    """Parses one `reserved_huge_pages` value into ((cell, page size in KiB), count)."""
    fields = dict(re.findall(r"(\w+)\s*:\s*(\w+)", line.lower()))
    try:
        size = fields["size"].upper().replace("I", "")
        size_kb = int(size) if size.isdigit() else int(string_to_bytes(size)) // 1024
        cell_id, count = int(fields["node"]), int(fields["count"])
    except (KeyError, ValueError):
        raise ValueError(f"{line!r} is not like node:0,size:2048,count:64") from None
    if machine and not any(cell.id == cell_id and size_kb in cell.pages for cell in machine.cells):
        raise ValueError(f"there is no node {cell_id} with pages of {size_kb} KiB")
    return (cell_id, size_kb), count


def _ratios(conf: cfg.ConfigOpts) -> dict[str, float]:
    names = [f"{resource}_allocation_ratio" for resource in ("cpu", "ram", "disk")]
    return {name: conf[name] for name in names if conf[name] and is_set(conf, None, name)}


def _traits(names: list[str]) -> frozenset[str]:
    traits = frozenset(name.upper() for name in names if name)
    _, others = os_traits.check_traits(traits)
    if unknown := sorted(name for name in others if not re.fullmatch(r"CUSTOM_\w+", name)):
        raise ValueError(f"{', '.join(unknown)}: neither a standard trait nor CUSTOM_NAME")
    return traits
