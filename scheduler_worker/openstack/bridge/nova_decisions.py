"""Tells a worker in shadow mode which nodes nova-scheduler chose for a call.

The worker gets a copy of the call but not of the reply, so the choice is inferred from Nova's
databases and from the allocations in Placement.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from oslo_messaging import Target

from scheduler_worker.model.bridge import ChosenNodes, NovaCall
from scheduler_worker.model.errors import ConfigError, SchedulerUnavailable
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.bridge import tables
from scheduler_worker.openstack.bridge.database import db_time
from scheduler_worker.openstack.bridge.databases import CELL0, Databases
from scheduler_worker.openstack.migration_status import ENDED_MIGRATIONS
from scheduler_worker.openstack.placement.api import Placement

# Nova creates a migration's record within this many seconds of the API request.
_MIGRATION_RECORD_DELAY = 5

_instance, _migration = tables.instances.c, tables.migrations.c


class NovaDecisionEndpoint:
    """The RPC endpoint for that query. It only reads. `key_of` finds a node by its UUID."""

    target = Target(version="1.0")

    def __init__(
        self, placement: Placement, databases: Databases, key_of: Callable[[str], NodeKey | None]
    ) -> None:
        self._placement = placement
        self._databases = databases
        self._key_of = key_of

    def outcome(self, context: object, call: Any) -> ChosenNodes | None:
        """Returns the node of each instance, () if Nova refused, or None if it is not yet known."""
        with contextlib.suppress(ConfigError, SchedulerUnavailable):  # Other tasks log these.
            return self._outcome(parse(call, NovaCall, "call"))
        return None

    def _outcome(self, call: NovaCall) -> ChosenNodes | None:
        cell_uuid, recorded = self._cell_of(call.instance_uuids[0]), {}
        if cell_uuid == CELL0:
            return ()
        if mapping := next((x for x in self._databases.cells() if x.uuid == cell_uuid), None):
            with self._databases.of(mapping).connect() as cell:
                if not call.is_move:
                    recorded = _original_nodes(cell, call)
                elif move := _migration_of(cell, call):
                    # An evacuation names the host that was asked for, but not yet a node.
                    if move.dest_node:
                        return ((move.dest_compute, move.dest_node),)
                    return () if move.status in ("error", "failed") else None
        # The last instance is looked up first. Until it has its allocation, Nova may still delete
        # those of the others.
        nodes = []
        for uuid in reversed(call.instance_uuids):
            if not (node := recorded.get(uuid) or self._allocated(uuid, call)):
                return None
            nodes.append(node)
        return tuple(reversed(nodes))

    def _cell_of(self, instance_uuid: str) -> str | None:
        cell, mapped = tables.cell_mappings.c, tables.instance_mappings.c
        statement = sa.select(cell.uuid).where(
            cell.id == mapped.cell_id, mapped.instance_uuid == instance_uuid
        )
        with self._databases.api.connect() as api:
            uuid: str | None = api.scalar(statement)
        return uuid

    def _allocated(self, instance_uuid: str, call: NovaCall) -> NodeKey | None:
        nodes = map(self._key_of, self._placement.consumer(instance_uuid).allocations)
        return next((node for node in nodes if node and node[0] not in call.ignore_hosts), None)


def _original_nodes(cell: sa.Connection, call: NovaCall) -> dict[str, NodeKey]:
    """Returns where the instances were built, even if they have been moved or deleted since."""
    current = sa.select(_instance.uuid, _instance.host, _instance.node).where(
        _instance.uuid.in_(call.instance_uuids)
    )
    sources = (
        sa.select(_migration.instance_uuid, _migration.source_compute, _migration.source_node)
        .where(_migration.instance_uuid.in_(call.instance_uuids))
        .order_by(_migration.id.desc())
    )
    rows = [*cell.execute(current), *cell.execute(sources)]
    return {uuid: (host, node) for uuid, host, node in rows if host and node}


def _migration_of(cell: sa.Connection, call: NovaCall) -> Any:
    """Returns the migration that the call was for, or None, as for an unshelve.

    The call does not name its migration, so that is recognised by the time when it was created.
    """
    is_older = _migration.status.in_(ENDED_MIGRATIONS) & (
        sa.func.coalesce(_migration.updated_at, _migration.created_at) < db_time(int(call.began_at))
    )
    moves = cell.execute(
        tables.migrations.select()
        .where(_migration.instance_uuid == call.instance_uuids[0], ~is_older)
        .where(_migration.created_at >= db_time(call.began_at - _MIGRATION_RECORD_DELAY))
        .order_by(_migration.id)
    ).all()
    latest = db_time(min(call.copied_at, call.began_at + _MIGRATION_RECORD_DELAY))
    return next(reversed([move for move in moves if move.created_at <= latest] or moves[:1]), None)
