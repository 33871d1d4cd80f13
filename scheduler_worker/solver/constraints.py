"""The filters under the solver's names. A constraint's cap is its filter's `capacity`."""

from scheduler_worker.filters import (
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


class RamConstraint(resources.RamFilter): ...


class VcpuConstraint(resources.CoreFilter): ...


class DiskConstraint(resources.DiskFilter): ...


class AggregateRamConstraint(resources.AggregateRamFilter): ...


class AggregateVcpuConstraint(resources.AggregateCoreFilter): ...


class AggregateDiskConstraint(resources.AggregateDiskFilter): ...


class ExactRamConstraint(resources.ExactRamFilter): ...


class ExactVcpuConstraint(resources.ExactCoreFilter): ...


class ExactDiskConstraint(resources.ExactDiskFilter): ...


class NumInstancesConstraint(load.NumInstancesFilter): ...


class AggregateNumInstancesConstraint(load.AggregateNumInstancesFilter): ...


class IoOpsConstraint(load.IoOpsFilter): ...


class NUMATopologyConstraint(numa.NUMATopologyFilter): ...


class PciPassthroughConstraint(pci.PciPassthroughFilter): ...


class ServerGroupAffinityConstraint(server_groups.ServerGroupAffinityFilter): ...


class ServerGroupAntiAffinityConstraint(server_groups.ServerGroupAntiAffinityFilter): ...


class ServerGroupAggregateAffinityConstraint(server_groups.ServerGroupAggregateAffinityFilter): ...


class ServerGroupAggregateAntiAffinityConstraint(
    server_groups.ServerGroupAggregateAntiAffinityFilter
): ...


class NoConstraint(compute.AllHostsFilter): ...


class ActiveHostsConstraint(compute.ComputeFilter): ...


class AvailabilityZoneConstraint(compute.AvailabilityZoneFilter): ...


class RetryConstraint(compute.RetryFilter): ...


class ComputeCapabilitiesConstraint(capabilities.ComputeCapabilitiesFilter): ...


class ImagePropertiesConstraint(image.ImagePropertiesFilter): ...


class IsolatedHostsConstraint(image.IsolatedHostsFilter): ...


class AggregateInstanceExtraSpecsConstraint(aggregates.AggregateInstanceExtraSpecsFilter): ...


class AggregateImagePropertiesIsolationConstraint(aggregates.AggregateImagePropertiesIsolation): ...


class AggregateTypeAffinityConstraint(aggregates.AggregateTypeAffinityFilter): ...


class AggregateMultiTenancyIsolationConstraint(aggregates.AggregateMultiTenancyIsolation): ...


class JsonConstraint(query.JsonFilter):
    """Judges each node as it is before the batch."""

    once_per_request = True


class MetricsConstraint(load.MetricsFilter): ...


class TypeAffinityConstraint(neighbours.TypeAffinityFilter): ...


class SameHostConstraint(neighbours.SameHostFilter): ...


class DifferentHostConstraint(neighbours.DifferentHostFilter): ...


class SimpleCidrAffinityConstraint(neighbours.SimpleCIDRAffinityFilter): ...
