"""What Nova's objects cannot be asked: which rows changed, and a few columns of many rows.

The queries run on Nova's own models and connections.
"""

from collections.abc import Collection
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from nova.db.api import api as api_db
from nova.db.api.models import HostMapping
from nova.db.main import api as cell_db
from nova.db.main.models import ComputeNode, Instance, InstanceSystemMetadata, Migration, Service

_ENDED_MIGRATIONS = ("confirmed", "reverted", "error", "failed", "completed", "cancelled", "done")


def _rows(context: Any, statement: sa.Select[Any]) -> list[Any]:
    with cell_db.get_context_manager(context).reader.using(context) as session:
        return list(session.execute(statement))


def _names(context: Any, *statements: sa.Select[Any]) -> set[str]:
    return {name for each in statements for row in _rows(context, each) for name in row if name}


def all_hosts(context: Any) -> set[str]:
    return _names(context, sa.select(ComputeNode.host).where(ComputeNode.deleted == 0))


def hosts_changed(context: Any, since: datetime) -> set[str]:
    stamps = ComputeNode.created_at, ComputeNode.updated_at, ComputeNode.deleted_at
    return _names(
        context,
        sa.select(ComputeNode.host).where(sa.or_(*(stamp >= since for stamp in stamps))),
        sa.select(Instance.host).where(Instance.updated_at >= since).distinct(),
        sa.select(Migration.source_compute, Migration.dest_compute).where(
            Migration.updated_at >= since
        ),
    )


def nodes_deleted(context: Any, since: datetime) -> set[tuple[str, str]]:
    """Host and node names that went out of use, and have not been taken again."""
    names = sa.select(ComputeNode.host, ComputeNode.hypervisor_hostname)
    deleted = _rows(context, names.where(ComputeNode.deleted_at >= since))
    live = _rows(context, names.where(ComputeNode.deleted == 0))
    return set(map(tuple, deleted)) - set(map(tuple, live))


def nodes_of(context: Any, hosts: Collection[str]) -> list[Any]:
    """A node with no service cannot be reached, so it is left out."""
    return _rows(
        context,
        sa.select(ComputeNode.__table__)
        .join(Service, Service.host == ComputeNode.host)
        .where(ComputeNode.host.in_(hosts), ComputeNode.deleted == 0)
        .where(Service.binary == "nova-compute", Service.deleted == 0),
    )


def unusual_services(context: Any, silent_since: datetime, below_version: int) -> list[Any]:
    """Only these are read: every healthy service rewrites its row every few seconds."""
    is_unusual = sa.or_(
        Service.disabled,
        Service.forced_down,
        sa.func.coalesce(Service.last_seen_up, Service.created_at) < silent_since,
        Service.version < below_version,
    )
    statement = sa.select(Service.__table__).where(
        Service.binary == "nova-compute", Service.deleted == 0, is_unusual
    )
    return _rows(context, statement)


def _instances() -> sa.Select[Any]:
    return sa.select(
        Instance.uuid,
        Instance.host,
        Instance.node,
        Instance.project_id,
        Instance.instance_type_id,
        Instance.vm_state,
        Instance.task_state,
        Instance.updated_at,
    ).where(Instance.deleted == 0, Instance.vm_state != "deleted")


def instances_on(context: Any, hosts: Collection[str]) -> list[Any]:
    return _rows(context, _instances().where(Instance.host.in_(hosts)))


def moves_touching(context: Any, hosts: Collection[str]) -> list[Any]:
    """Instances under way from or to the hosts, each with its migration."""
    statement = (
        _instances()
        .add_columns(
            Migration.status,
            Migration.source_compute,
            Migration.source_node,
            Migration.dest_compute,
            Migration.dest_node,
            Migration.old_instance_type_id,
            Migration.new_instance_type_id,
            Migration.updated_at.label("moved_at"),
        )
        .join(Migration, Migration.instance_uuid == Instance.uuid)
        .where(Migration.deleted == 0, Migration.status.not_in(_ENDED_MIGRATIONS))
        .where(Migration.source_compute.in_(hosts) | Migration.dest_compute.in_(hosts))
        # A migration that was abandoned half-way holds nothing.
        .where(Instance.task_state.is_not(None) | (Instance.vm_state == "resized"))
        .order_by(Migration.id)
    )
    return _rows(context, statement)


def image_metadata_on(context: Any, hosts: Collection[str]) -> list[Any]:
    """Rows of instance UUID, key and value."""
    item = InstanceSystemMetadata
    statement = (
        sa.select(item.instance_uuid, item.key, item.value)
        .join(Instance, Instance.uuid == item.instance_uuid)
        .where(Instance.host.in_(hosts), Instance.deleted == 0)
        .where(item.deleted == 0, item.key.startswith("image_", autoescape=True))
    )
    return _rows(context, statement)


def unmapped_among(context: Any, hosts: Collection[str]) -> set[str]:
    if not hosts:
        return set()
    with api_db.context_manager.reader.independent.using(context) as session:
        mapped = session.scalars(sa.select(HostMapping.host).where(HostMapping.host.in_(hosts)))
        return set(hosts).difference(mapped)
