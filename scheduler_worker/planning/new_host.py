"""The report of a host that has just been bought, and is built like one that we know."""

from collections import Counter
from collections.abc import Callable, Collection

import os_traits
from msgspec.structs import replace

from scheduler_worker.model.hardware import HostHardware
from scheduler_worker.model.load import Load
from scheduler_worker.model.providers import Provider, Supply
from scheduler_worker.model.report import FlatUsage, HostReport, Shape, Workload
from scheduler_worker.model.spec import Spec
from scheduler_worker.planning.moves.guests import why_unlisted
from scheduler_worker.state.departure import without
from scheduler_worker.state.fleet.state import HostState
from scheduler_worker.state.hardware.release import without_guests

_DISABLED = frozenset({os_traits.COMPUTE_STATUS_DISABLED})


def empty_copy(model: HostState, spec_of: Callable[[Shape | None], Spec | None]) -> HostReport:
    """Returns the node's report as it would be if the node were up, idle and empty."""
    report = model.own_report
    for uuid, instance in (report.instances or {}).items():
        if spec := spec_of(instance.shape):
            report = without(report, uuid, spec, model.resources_for(spec.demand))
    # What is still in use is the host's own reserve, unless some instances are unaccounted for.
    is_reserve = not (report.instances or model.announced or why_unlisted(model))
    providers = report.facts.placement_providers or ()
    # A pool of storage that the hosts share is no emptier for a new host.
    shared = {x.resource for each in providers[1:] if not each.ancestors for x in each.supplies}
    return replace(
        report,
        enabled=True,
        disabled_reason=None,
        outage=None,
        facts=replace(
            report.facts,
            uuid=None,
            traits=report.facts.traits - _DISABLED,
            placement_providers=_unused(providers, model, shared) or None,
        ),
        usage=report.usage if is_reserve else _with_nothing_used(report.usage),
        workload=Workload(),
        inventories={
            name: each if name in shared else replace(each, used=0)
            for name, each in report.inventories.items()
        },
        hardware=HostHardware(without_guests(report.hardware).cells, report.hardware.pools),
        instances={},
        consumers=None,
        load=Load(model.load.own) if model.load else None,
    )


def _with_nothing_used(usage: FlatUsage) -> FlatUsage:
    return replace(
        usage, vcpus_used=0, memory_mb_used=0, local_gb_used=0, disk_available_least=None
    )


def _unused(
    providers: tuple[Provider, ...], model: HostState, shared: Collection[str]
) -> tuple[Provider, ...]:
    """A report gives only what each provider has free, so they are taken to be of one size."""
    counts = Counter(supply.resource for each in providers for supply in each.supplies)
    usage = model.resource_usage()

    def unused(supply: Supply) -> Supply:
        name = supply.resource
        if supply.free is None or name in shared or name not in usage:
            return supply
        return replace(supply, free=int(usage[name].limit // counts[name]))

    return tuple(
        replace(each, supplies=tuple(map(unused, each.supplies)), traits=each.traits - _DISABLED)
        for each in providers
    )
