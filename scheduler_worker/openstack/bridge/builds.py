"""Tells a worker whether Nova is still building or moving the instances of overdue claims."""

import contextlib
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa
from oslo_messaging import Target

from scheduler_worker.model.errors import ConfigError, SchedulerUnavailable
from scheduler_worker.model.parsing import parse
from scheduler_worker.openstack.bridge import tables
from scheduler_worker.openstack.bridge.databases import CellMapping, Databases

_instance, _mapping = tables.instances.c, tables.instance_mappings.c
_request = sa.table("build_requests", sa.column("instance_uuid")).c

# Nova sets a task before it asks the scheduler about any move, and clears it when the move ends
# or fails. A build that waits for its turn on the host may have no task.
_IS_UNDER_WAY = (_instance.deleted == 0) & (
    (_instance.vm_state == "building") | _instance.task_state.is_not(None)
)


class BuildStatusEndpoint:
    """The RPC endpoint that workers ask before they expire a claim. It only reads."""

    target = Target(version="1.0")

    def __init__(self, databases: Databases) -> None:
        self._databases = databases

    def under_way(self, context: object, instance_uuids: Any) -> dict[str, bool]:
        """Returns, by UUID, whether each instance is being built or moved.

        An instance is left out if the database that has it cannot be read.
        """
        with contextlib.suppress(ConfigError, SchedulerUnavailable):  # Other tasks log these.
            return self._under_way(parse(instance_uuids, list[str], "instance_uuids"))
        return {}

    def _under_way(self, uuids: list[str]) -> dict[str, bool]:
        # The conductor maps an instance to its cell before it deletes the build request. Read in
        # this order, a new instance is always found in one or the other.
        requests = sa.select(_request.instance_uuid).where(_request.instance_uuid.in_(uuids))
        mappings = sa.select(_mapping.instance_uuid, _mapping.cell_id).where(
            _mapping.instance_uuid.in_(uuids)
        )
        with self._databases.api.connect() as api:
            requested = set(api.scalars(requests))
            mapped = api.execute(mappings).all()

        answer = dict.fromkeys(uuids, False)
        for cell in self._databases.cells():
            own = [uuid for uuid, cell_id in mapped if cell_id == cell.id]
            try:
                answer |= dict.fromkeys(self._under_way_in(cell, own), True)
            except (ConfigError, SchedulerUnavailable):
                answer = {uuid: each for uuid, each in answer.items() if uuid not in own}
        return answer | dict.fromkeys(requested, True)

    def _under_way_in(self, cell: CellMapping, uuids: Collection[str]) -> Collection[str]:
        if not uuids:
            return ()
        statement = sa.select(_instance.uuid).where(_instance.uuid.in_(uuids), _IS_UNDER_WAY)
        with self._databases.of(cell).connect() as connection:
            return connection.scalars(statement).all()
