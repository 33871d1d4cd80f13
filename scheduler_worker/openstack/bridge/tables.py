"""The columns that the bridge uses of Nova's tables. Every release from Yoga on has them."""

from typing import Any

import sqlalchemy as sa

API = sa.MetaData()
CELL = sa.MetaData()


def _table(
    name: str,
    schema: sa.MetaData,
    *,
    texts: str = "",
    integers: str = "",
    floats: str = "",
    flags: str = "",
    times: str = "",
) -> sa.Table:
    kinds: dict[Any, str] = {
        sa.Text: texts,
        sa.Integer: integers,
        sa.Float: floats,
        sa.Boolean: flags,
        sa.DateTime: times,
    }
    columns: list[sa.Column[Any]] = [
        sa.Column(column, kind) for kind, names in kinds.items() for column in names.split()
    ]
    return sa.Table(name, schema, *columns)


cell_mappings = _table(
    "cell_mappings", API, texts="uuid name database_connection", integers="id", flags="disabled"
)
host_mappings = _table("host_mappings", API, texts="host", integers="cell_id", times="created_at")
instance_mappings = _table("instance_mappings", API, texts="instance_uuid", integers="cell_id")
aggregates = _table("aggregates", API, texts="uuid name", integers="id")
aggregate_hosts = _table("aggregate_hosts", API, texts="host", integers="aggregate_id")
aggregate_metadata = _table("aggregate_metadata", API, texts="key value", integers="aggregate_id")
request_specs = _table("request_specs", API, texts="instance_uuid spec")
instance_groups = _table("instance_groups", API, texts="uuid", integers="id")
group_members = _table("instance_group_member", API, texts="instance_uuid", integers="group_id")
group_policies = _table("instance_group_policy", API, texts="policy rules", integers="group_id")

# Nova soft-deletes a cell's rows: `deleted` is 0 while they are in use.
compute_nodes = _table(
    "compute_nodes",
    CELL,
    texts="uuid host hypervisor_hostname host_ip hypervisor_type "
    "cpu_info supported_instances stats metrics numa_topology pci_stats",
    integers="deleted mapped hypervisor_version vcpus vcpus_used memory_mb memory_mb_used "
    "local_gb local_gb_used disk_available_least",
    floats="cpu_allocation_ratio ram_allocation_ratio disk_allocation_ratio",
    times="created_at updated_at deleted_at",
)
services = _table(
    "services",
    CELL,
    texts="uuid host binary topic disabled_reason",
    integers="deleted version report_count",
    flags="disabled forced_down",
    times="created_at updated_at last_seen_up",
)
instances = _table(
    "instances",
    CELL,
    texts="uuid display_name host node project_id vm_state task_state",
    integers="deleted instance_type_id power_state",
    times="updated_at",
)
instance_extra = _table("instance_extra", CELL, texts="instance_uuid numa_topology vcpu_model")
instance_info_caches = _table(
    "instance_info_caches", CELL, texts="instance_uuid network_info", integers="deleted"
)
block_device_mapping = _table(
    "block_device_mapping",
    CELL,
    texts="instance_uuid connection_info",
    integers="id deleted",
    times="updated_at",
)
# Older releases of Nova lack this one table, so it is left out of the schema check.
share_mapping = _table("share_mapping", sa.MetaData(), texts="instance_uuid")
migrations = _table(
    "migrations",
    CELL,
    texts="instance_uuid status source_compute source_node dest_compute dest_node",
    integers="id deleted old_instance_type_id new_instance_type_id",
    times="created_at updated_at",
)
instance_metadata = _table(
    "instance_metadata", CELL, texts="instance_uuid key value", integers="deleted"
)
instance_system_metadata = _table(
    "instance_system_metadata", CELL, texts="instance_uuid key value", integers="deleted"
)
