"""The solver's constraints, which are the filters under the names of nova-solver-scheduler.

A constraint allows a node as many instances as its filter's `capacity` does.
"""

from scheduler_worker.engine.filters import (
    aggregates,
    capabilities,
    compute,
    image,
    load,
    neighbours,
    numa,
    pci,
    query,
    resources,
    server_groups,
)
from scheduler_worker.plugin import Filter

# Each key is the name of a constraint without its ending, "Constraint".
_FILTERS: dict[str, type[Filter]] = {
    "Ram": resources.RamFilter,
    "Vcpu": resources.CoreFilter,
    "Disk": resources.DiskFilter,
    "AggregateRam": resources.AggregateRamFilter,
    "AggregateVcpu": resources.AggregateCoreFilter,
    "AggregateDisk": resources.AggregateDiskFilter,
    "ExactRam": resources.ExactRamFilter,
    "ExactVcpu": resources.ExactCoreFilter,
    "ExactDisk": resources.ExactDiskFilter,
    "NumInstances": load.NumInstancesFilter,
    "AggregateNumInstances": load.AggregateNumInstancesFilter,
    "IoOps": load.IoOpsFilter,
    "NUMATopology": numa.NUMATopologyFilter,
    "PciPassthrough": pci.PciPassthroughFilter,
    "ServerGroupAffinity": server_groups.ServerGroupAffinityFilter,
    "ServerGroupAntiAffinity": server_groups.ServerGroupAntiAffinityFilter,
    "ServerGroupAggregateAffinity": server_groups.ServerGroupAggregateAffinityFilter,
    "ServerGroupAggregateAntiAffinity": server_groups.ServerGroupAggregateAntiAffinityFilter,
    "No": compute.AllHostsFilter,
    "ActiveHosts": compute.ComputeFilter,
    "AvailabilityZone": compute.AvailabilityZoneFilter,
    "Retry": compute.RetryFilter,
    "ComputeCapabilities": capabilities.ComputeCapabilitiesFilter,
    "ImageProperties": image.ImagePropertiesFilter,
    "IsolatedHosts": image.IsolatedHostsFilter,
    "AggregateInstanceExtraSpecs": aggregates.AggregateInstanceExtraSpecsFilter,
    "AggregateImagePropertiesIsolation": aggregates.AggregateImagePropertiesIsolation,
    "AggregateTypeAffinity": aggregates.AggregateTypeAffinityFilter,
    "AggregateMultiTenancyIsolation": aggregates.AggregateMultiTenancyIsolation,
    "Metrics": load.MetricsFilter,
    "TypeAffinity": neighbours.TypeAffinityFilter,
    "SameHost": neighbours.SameHostFilter,
    "DifferentHost": neighbours.DifferentHostFilter,
    "SimpleCidrAffinity": neighbours.SimpleCIDRAffinityFilter,
}


class JsonConstraint(query.JsonFilter):
    """Tests the query on each node as it is before any instance of the batch is placed."""

    once_per_request = True


BUILT_IN: dict[str, type] = {"JsonConstraint": JsonConstraint} | {
    f"{name}Constraint": type(f"{name}Constraint", (base,), {}) for name, base in _FILTERS.items()
}
