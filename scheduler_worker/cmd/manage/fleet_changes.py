"""The flags that ask "what if?" of a fleet, for every command that works on a snapshot of one."""

import argparse
import logging
from collections.abc import Mapping, Sequence

from msgspec.structs import replace
from oslo_config import cfg

from scheduler_worker.cmd.manage.base import Arguments, key_value
from scheduler_worker.cmd.manage.inputs.cells import decimal_number
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.options import is_set
from scheduler_worker.model.report import DISK_GB, MEMORY_MB, VCPU, HostReport
from scheduler_worker.model.value import LARGEST_FIGURE
from scheduler_worker.service.configuration import cache_settings
from scheduler_worker.state.snapshot import Snapshot

LOG = logging.getLogger(__name__)

# Each of these names is both a config option and a field of a report.
_RATIO_NAMES = {
    VCPU: "cpu_allocation_ratio",
    MEMORY_MB: "ram_allocation_ratio",
    DISK_GB: "disk_allocation_ratio",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ratio",
        metavar="CLASS=RATIO",
        dest="ratios",
        type=_ratio,
        action="append",
        default=[],
        help="Suppose this allocation ratio on every host, whatever it reports, as in VCPU=8. "
        "May be repeated.",
    )


def apply(fleet: Snapshot, args: Arguments, *confs: cfg.ConfigOpts) -> Snapshot:
    """Returns the fleet as the flags change it.

    It also warns if one of the `confs` sets an allocation ratio that the hosts' own ratios
    overrule.
    """
    ratios, reports = dict(args.ratios), [node.report for node in fleet.nodes]
    for resource in ratios:
        _check_can_override(resource, reports)
    for resource in _RATIO_NAMES:
        if resource not in ratios:
            _warn_if_overruled(resource, reports, confs)
    if not ratios:
        return fleet
    nodes = [replace(node, report=_with_ratios(node.report, ratios)) for node in fleet.nodes]
    return replace(fleet, nodes=nodes)


def _ratio(text: str) -> tuple[str, float]:
    resource, value = key_value(text)
    try:
        ratio = decimal_number(resource, value)
    except InvalidRequest as fault:
        raise argparse.ArgumentTypeError(str(fault)) from None
    if not 0 < ratio <= LARGEST_FIGURE:
        raise argparse.ArgumentTypeError(f"{resource}: {value} is out of range for a ratio")
    return resource.strip().upper(), ratio


def _check_can_override(resource: str, reports: Sequence[HostReport]) -> None:
    classes = set(_RATIO_NAMES).union(*(report.inventories for report in reports))
    if resource not in classes:
        known = ", ".join(sorted(classes))
        raise InvalidRequest(f"--ratio: no host has {resource}. They have {known}.")
    for report in reports:
        providers = report.facts.placement_providers or ()
        supplies = (supply for provider in providers for supply in provider.supplies)
        if any(each.resource == resource and each.free is not None for each in supplies):
            raise InvalidRequest(
                f"--ratio: {report.host!r} has {resource} from other resource providers, "
                "and its report gives only what is free of them."
            )


def _with_ratios(report: HostReport, ratios: Mapping[str, float]) -> HostReport:
    flat = {_RATIO_NAMES[name]: ratios[name] for name in ratios.keys() & _RATIO_NAMES.keys()}
    inventories = {
        name: replace(each, allocation_ratio=ratios.get(name, each.allocation_ratio))
        for name, each in report.inventories.items()
    }
    return replace(report, usage=replace(report.usage, **flat), inventories=inventories)


def _warn_if_overruled(
    resource: str, reports: Sequence[HostReport], confs: Sequence[cfg.ConfigOpts]
) -> None:
    name = _RATIO_NAMES[resource]
    if not any(conf[name] and is_set(conf, None, name) for conf in confs):
        return
    own = [_own_ratio(report, resource) for report in reports]
    for ratio in sorted({getattr(cache_settings(conf), name) for conf in confs}):
        if count := sum(each not in (None, ratio) for each in own):
            LOG.warning(
                "%s = %g does not apply to %d of %d hosts, as a host's own ratio wins. "
                "To override those, give --ratio %s=%g.",
                *(name, ratio, count, len(reports), resource, ratio),
            )


def _own_ratio(report: HostReport, resource: str) -> float | None:
    inventory = report.inventories.get(resource)
    flat: float | None = getattr(report.usage, _RATIO_NAMES[resource])
    return (inventory and inventory.allocation_ratio) or flat or None
