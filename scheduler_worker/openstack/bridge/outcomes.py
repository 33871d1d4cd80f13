"""What became of a call to nova-scheduler. Its reply cannot be copied, so this reads its traces."""

import contextlib
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from oslo_messaging import Target

from scheduler_worker.model.bridge import ChosenNodes, NovaCall
from scheduler_worker.model.errors import ConfigError, SchedulerUnavailable
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.bridge import queries, tables
from scheduler_worker.openstack.bridge.database import stamp
from scheduler_worker.openstack.bridge.databases import CELL0, Databases
from scheduler_worker.openstack.placement.api import Placement

# Within this long of the request, Nova has made the record of its migration.
_USUAL_DELAY = 5

_instance, _migration = tables.instances.c, tables.migrations.c


class Outcomes:
    """An RPC endpoint, which only reads. `key_of` finds a node by its UUID."""

    target = Target(version="1.0")

    def __init__(
        self, placement: Placement, databases: Databases, key_of: Callable[[str], NodeKey | None]
    ) -> None:
        self._placement = placement
        self._databases = databases
        self._key_of = key_of

    def outcome(self, context: object, call: Any) -> ChosenNodes | None:
        """None while it is not known."""
        with contextlib.suppress(ConfigError, SchedulerUnavailable):  # the other tasks log those
            return self._outcome(parse(call, NovaCall, "call"))
        return None

    def _outcome(self, call: NovaCall) -> ChosenNodes | None:
        cell_uuid, recorded = self._cell_of(call.instance_uuids[0]), {}
        if cell_uuid == CELL0:
            return ()
        if mapping := next((x for x in self._databases.cells() if x.uuid == cell_uuid), None):
            with self._databases.of(mapping).connect() as cell:
                if not call.is_move:
                    recorded = _first_homes(cell, call)
                elif move := _migration_of(cell, call):
                    # An evacuation names the host that was asked for, but not yet a node.
                    if move.dest_node:
                        return ((move.dest_compute, move.dest_node),)
                    return () if move.status in ("error", "failed") else None
        # The last first: until it has its allocation, Nova may yet take back the others'.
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


def _first_homes(cell: sa.Connection, call: NovaCall) -> dict[str, NodeKey]:
    """Where the instances were built, even if they have been moved or deleted since."""
    homes = sa.select(_instance.uuid, _instance.host, _instance.node).where(
        _instance.uuid.in_(call.instance_uuids)
    )
    sources = (
        sa.select(_migration.instance_uuid, _migration.source_compute, _migration.source_node)
        .where(_migration.instance_uuid.in_(call.instance_uuids))
        .order_by(_migration.id.desc())
    )
    rows = [*cell.execute(homes), *cell.execute(sources)]
    return {uuid: (host, node) for uuid, host, node in rows if host and node}


def _migration_of(cell: sa.Connection, call: NovaCall) -> Any:
    """Nothing in the call names it, so it is known by its time. An unshelve has none."""
    is_older = _migration.status.in_(queries.ENDED_MIGRATIONS) & (
        sa.func.coalesce(_migration.updated_at, _migration.created_at) < stamp(int(call.began_at))
    )
    moves = cell.execute(
        tables.migrations.select()
        .where(_migration.instance_uuid == call.instance_uuids[0], ~is_older)
        .where(_migration.created_at >= stamp(call.began_at - _USUAL_DELAY))
        .order_by(_migration.id)
    ).all()
    latest = stamp(min(call.copied_at, call.began_at + _USUAL_DELAY))
    return next(reversed([move for move in moves if move.created_at <= latest] or moves[:1]), None)
