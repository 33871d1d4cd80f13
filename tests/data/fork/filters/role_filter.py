"""What a fork might add to nova/scheduler/filters."""

from nova.scheduler import filters
from nova.scheduler.filters import utils


class RoleFilter(filters.BaseHostFilter):
    """With the hint `as_role`, a caller who has that role gets the project's own hosts."""

    def host_passes(self, host_state, spec_obj):
        role, caller = spec_obj.get_scheduler_hint("as_role"), spec_obj._context
        if not role:
            return True
        owners = utils.aggregate_values_from_key(host_state, "owner")
        return role in caller.roles and caller.project_id in owners and _is_whole(host_state)


def _is_whole(host):
    """Every one of Nova's objects can be built in this release."""
    return (
        host.numa_topology.cells[0].pcpuset
        and host.pci_stats.pools
        and all(instance.host == host.host for instance in host.instances.values())
        and not host.metrics.to_list()
        and not host.service["disabled"]
    )
