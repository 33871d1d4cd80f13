"""The queries of Nova's databases from which the bridge makes its reports."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from scheduler_worker.openstack.bridge import tables
from scheduler_worker.openstack.migration_status import ENDED_MIGRATIONS

_PER_QUERY = 1000
_LATEST_VOLUMES = 1000
# These are the statuses of a live migration, a cold one and an evacuation that have worked.
_SUCCEEDED = ("completed", "confirmed", "done")

_node = tables.compute_nodes.c
_service = tables.services.c
_instance = tables.instances.c
_migration = tables.migrations.c
_volume = tables.block_device_mapping.c
_ports = tables.instance_info_caches.c

_IS_COMPUTE = (_service.binary == "nova-compute") & (_service.deleted == 0)
_INSTANCES = tables.instances.select().where(
    _instance.deleted == 0, _instance.vm_state != "deleted"
)

# In a cell's database


def _names(cell: sa.Connection, *statements: sa.Executable) -> set[str]:
    return {name for each in statements for row in cell.execute(each) for name in row if name}


def all_hosts(cell: sa.Connection) -> set[str]:
    return _names(cell, sa.select(_node.host).where(_node.deleted == 0))


def hosts_changed(cell: sa.Connection, since: datetime) -> set[str]:
    """Returns the hosts whose nodes, instances, migrations or volumes changed since then."""
    times = _node.created_at, _node.updated_at, _node.deleted_at
    return _names(
        cell,
        sa.select(_node.host).where(sa.or_(*(column >= since for column in times))),
        sa.select(_instance.host).where(_instance.updated_at >= since).distinct(),
        sa.select(_migration.source_compute, _migration.dest_compute).where(
            _migration.updated_at >= since
        ),
        _hosts_with_new_volumes(since),
    )


def _hosts_with_new_volumes(since: datetime) -> sa.Executable:
    """Selects hosts by their volumes, as attaching one does not update the instance's row.

    The volumes' times have no index, so only the latest rows are searched.
    """
    last_id = sa.select(sa.func.max(_volume.id)).correlate(None).scalar_subquery()
    return (
        sa.select(_instance.host)
        .join(tables.block_device_mapping, _volume.instance_uuid == _instance.uuid)
        .where(_volume.id > last_id - _LATEST_VOLUMES, _volume.updated_at >= since)
    )


def nodes_deleted(cell: sa.Connection, since: datetime) -> set[tuple[str, str]]:
    """Returns the (host, node) names that were deleted since then and are not in use again."""
    names = sa.select(_node.host, _node.hypervisor_hostname)
    deleted = set(map(tuple, cell.execute(names.where(_node.deleted_at >= since))))
    return deleted - set(map(tuple, cell.execute(names.where(_node.deleted == 0))))


def nodes_of(cell: sa.Connection, hosts: Collection[str]) -> Sequence[Any]:
    """Returns the hosts' node rows. A node without a service is unreachable, and is left out."""
    statement = (
        tables.compute_nodes.select()
        .add_columns(_service.version.label("service_version"))
        .join(tables.services, _service.host == _node.host)
        .where(_node.host.in_(hosts), _node.deleted == 0, _IS_COMPUTE)
    )
    return cell.execute(statement).all()


def unusual_services(
    cell: sa.Connection, may_be_down: sa.ColumnElement[bool], below_version: int
) -> Sequence[Any]:
    """Returns the nova-compute services that are disabled, old, or possibly down.

    The others are not read, because every healthy service rewrites its row every few seconds.
    """
    is_unusual = sa.or_(
        _service.disabled, _service.forced_down, may_be_down, _service.version < below_version
    )
    return cell.execute(tables.services.select().where(_IS_COMPUTE, is_unusual)).all()


def instances_on(cell: sa.Connection, hosts: Collection[str]) -> Sequence[Any]:
    return cell.execute(_INSTANCES.where(_instance.host.in_(hosts))).all()


def migrating_instances(cell: sa.Connection, hosts: Collection[str]) -> Sequence[Any]:
    """Returns the instances that are moving from or to the hosts, each with its migration."""
    statement = (
        _INSTANCES.add_columns(
            _migration.status,
            _migration.source_compute,
            _migration.source_node,
            _migration.dest_compute,
            _migration.dest_node,
            _migration.old_instance_type_id,
            _migration.new_instance_type_id,
            _migration.updated_at.label("moved_at"),
        )
        .join(tables.migrations, _migration.instance_uuid == _instance.uuid)
        .where(_migration.deleted == 0, _migration.status.not_in(ENDED_MIGRATIONS))
        .where(_migration.source_compute.in_(hosts) | _migration.dest_compute.in_(hosts))
        # A migration that was abandoned half-way holds nothing.
        .where(_instance.task_state.is_not(None) | (_instance.vm_state == "resized"))
        .order_by(_migration.id)
    )
    return cell.execute(statement).all()


def image_metadata_on(cell: sa.Connection, hosts: Collection[str]) -> Sequence[Any]:
    """Returns the image properties of the hosts' instances, as rows of UUID, key and value."""
    item = tables.instance_system_metadata.c
    statement = (
        sa.select(item.instance_uuid, item["key"], item.value)
        .join(tables.instances, _instance.uuid == item.instance_uuid)
        .where(_instance.host.in_(hosts), _instance.deleted == 0)
        .where(item.deleted == 0, item["key"].startswith("image_", autoescape=True))
    )
    return cell.execute(statement).all()


def extras(cell: sa.Connection, uuids: Sequence[str]) -> dict[str, Any]:
    return _by_instance(cell, tables.instance_extra.select(), uuids)


def metadata_values(cell: sa.Connection, uuids: Sequence[str], key: str) -> dict[str, Any]:
    """Returns the row of each instance that has this key in its metadata."""
    item = tables.instance_metadata.c
    statement = tables.instance_metadata.select().where(item.deleted == 0, item["key"] == key)
    return _by_instance(cell, statement, uuids)


def last_moves(cell: sa.Connection, uuids: Sequence[str], since: datetime) -> dict[str, Any]:
    """Returns the last move of each instance that has changed hosts since then."""
    statement = (
        sa.select(_migration.instance_uuid, _migration.updated_at)
        .where(_migration.deleted == 0, _migration.status.in_(_SUCCEEDED))
        .where(_migration.updated_at >= since, _migration.source_compute != _migration.dest_compute)
        .order_by(_migration.updated_at)
    )
    return _by_instance(cell, statement, uuids)


def attachments(cell: sa.Connection, uuids: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields an instance's UUID and a feature name for each attachment that restricts its moves.

    The database searches the JSON itself, so that the storage passwords in it are never fetched.
    """
    volumes = sa.select(_volume.instance_uuid).where(_volume.deleted == 0)
    ports = sa.select(_ports.instance_uuid).where(_ports.deleted == 0)
    statements = {
        "encrypted_volume": volumes.where(_volume.connection_info.contains('"encrypted": true')),
        "vdpa_port": ports.where(_ports.network_info.contains('"vnic_type": "vdpa"')),
        "accelerator_port": ports.where(_ports.network_info.contains('"vnic_type": "accelerator-')),
    }
    if sa.inspect(cell).has_table(tables.share_mapping.name):
        statements["share"] = tables.share_mapping.select()
    for feature, statement in statements.items():
        yield from ((uuid, feature) for uuid in _by_instance(cell, statement, uuids))


def _by_instance(
    database: sa.Connection, statement: sa.Select[Any], uuids: Sequence[str]
) -> dict[str, Any]:
    column = statement.selected_columns.instance_uuid
    batches = (uuids[start : start + _PER_QUERY] for start in range(0, len(uuids), _PER_QUERY))
    rows = (row for some in batches for row in database.execute(statement.where(column.in_(some))))
    return {row.instance_uuid: row for row in rows}


# In the API database


def request_specs(api: sa.Connection, uuids: Sequence[str]) -> dict[str, Any]:
    return _by_instance(api, tables.request_specs.select(), uuids)


def groups_of(api: sa.Connection, uuids: Sequence[str]) -> dict[str, Any]:
    member, group, policy = tables.group_members, tables.instance_groups, tables.group_policies
    statement = (
        sa.select(member.c.instance_uuid, group.c.uuid, policy.c.policy, policy.c.rules)
        .join_from(member, group, group.c.id == member.c.group_id)
        .join(policy, policy.c.group_id == group.c.id)
    )
    return _by_instance(api, statement, uuids)


def count_groups(api: sa.Connection, up_to_id: int) -> tuple[int, int, int]:
    """Returns how many server groups have an id up to this, how many there are, and the last id."""
    id, count = tables.instance_groups.c.id, sa.func.count
    statement = sa.select(count(sa.case((id <= up_to_id, 1))), count(id), sa.func.max(id))
    older, total, last_id = api.execute(statement).one()
    return older, total, last_id or 0


def group_uuids(api: sa.Connection) -> set[str]:
    return set(api.scalars(sa.select(tables.instance_groups.c.uuid)))


def unmapped_among(api: sa.Connection, hosts: Collection[str]) -> set[str]:
    host = tables.host_mappings.c.host
    return set(hosts).difference(api.scalars(sa.select(host).where(host.in_(hosts))))


def aggregates(api: sa.Connection) -> list[dict[str, Any]]:
    found: dict[int, dict[str, Any]] = {
        row.id: row._asdict() | {"hosts": [], "metadata": {}}
        for row in api.execute(tables.aggregates.select())
    }
    # An aggregate that was created after the first query is left for the next reading.
    for member in api.execute(tables.aggregate_hosts.select()):
        if member.aggregate_id in found:
            found[member.aggregate_id]["hosts"].append(member.host)
    for item in api.execute(tables.aggregate_metadata.select()):
        if item.aggregate_id in found:
            found[item.aggregate_id]["metadata"][item.key] = item.value
    return list(found.values())
