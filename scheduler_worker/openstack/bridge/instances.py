"""Works out which instances a compute node's usage includes, for its report's `instances`.

Nova gives an instance its host, or a migration its destination, and only then saves the node's
usage. Listing the instance in between would end its claim while nothing else counts it.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa
from oslo_utils.strutils import bool_from_string

from scheduler_worker.bus.wire.objects import seconds
from scheduler_worker.bus.wire.plain_json import size_as_json
from scheduler_worker.bus.wire.stored_instance import read_stored
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import MAX_REPORT_BYTES
from scheduler_worker.model.load import LONGEST_COOL_DOWN, OPT_OUT_KEY
from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.bridge import images, queries
from scheduler_worker.openstack.bridge.database import Database, db_time

_STATUSES_BEFORE_CLAIM = ("accepted", "pre-migrating")
# These are Nova's codes for the power states "no state", "shut down", "crashed" and "suspended".
_NOT_RUNNING = (0, 4, 6, 7)


class _InstanceOnNode(NamedTuple):
    instance: Any
    flavor_id: int | None
    # This is set while nova-compute may still be claiming resources for the instance. Usage that
    # the node saved after this time includes the instance.
    arriving_at: datetime | None = None


class NodeInstances:
    """The instances on some hosts, read from the databases when the object is made.

    Make it before reading the nodes' rows, so that their usage is never the older of the two.
    """

    def __init__(
        self, cell: sa.Connection, api: Database, hosts: Collection[str], with_images: bool
    ) -> None:
        self._by_node: dict[NodeKey, list[_InstanceOnNode]] = defaultdict(list)
        for instance in queries.instances_on(cell, hosts):
            arriving_at = instance.updated_at if _is_arriving(instance) else None
            on_node = _InstanceOnNode(instance, instance.instance_type_id, arriving_at)
            self._by_node[instance.host, instance.node].append(on_node)
        for move in queries.migrating_instances(cell, hosts):
            for key, on_node in _ends_of(move):
                self._by_node[key].append(on_node)
        self._images = _image_properties(cell, hosts) if with_images else {}
        uuids = {each.instance.uuid for some in self._by_node.values() for each in some}
        self._stored = _stored(cell, api, sorted(uuids)) if uuids else {}

    def counted_by(self, node: Any, listed_before: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns the `instances` of the node's report.

        An arriving instance that is in `listed_before`, the previous report's list, stays listed.
        """
        counted = {(entry["uuid"], entry["flavor_id"]) for entry in listed_before}
        saved_at = node.updated_at or node.created_at
        entries = {}
        for instance, flavor_id, arriving_at in self._by_node[node.host, node.hypervisor_hostname]:
            uuid = instance.uuid
            if arriving_at is None or arriving_at < saved_at or (uuid, flavor_id) in counted:
                entry = {"uuid": uuid, "project_id": instance.project_id, "flavor_id": flavor_id}
                if instance.display_name:
                    entry["name"] = instance.display_name
                if properties := self._images.get(uuid):
                    entry["image_properties"] = properties
                if stored := self._stored.get(uuid):
                    entry |= stored | _state_fields(instance, stored.get("features", []))
                entries[uuid] = entry
        listed = [entries[uuid] for uuid in sorted(entries)]
        return listed if _is_small_enough(listed) else list(map(_with_group_only, listed))


def _stored(cell: sa.Connection, api: Database, uuids: list[str]) -> dict[str, dict[str, Any]]:
    """Returns each instance's request and features, and what `plan relieve` must know, by UUID.

    An instance whose request spec is missing or malformed is left out.
    """
    with api.connect() as connection:
        specs, groups = (
            queries.request_specs(connection, uuids),
            queries.groups_of(connection, uuids),
        )
    extras = queries.extras(cell, uuids)
    stored = {}
    for uuid, row in specs.items():
        own = (extra.numa_topology, extra.vcpu_model) if (extra := extras.get(uuid)) else ()
        with contextlib.suppress(InvalidRequest):
            stored[uuid] = read_stored(row.spec, groups.get(uuid), *own)
    for uuid, feature in queries.attachments(cell, list(stored)):
        stored[uuid].setdefault("features", []).append(feature)
    for uuid, row in queries.metadata_values(cell, list(stored), OPT_OUT_KEY).items():
        if not bool_from_string(row.value, default=True):
            stored[uuid]["may_relieve"] = False
    since = db_time(time.time() - LONGEST_COOL_DOWN)
    for uuid, row in queries.last_moves(cell, list(stored), since).items():
        stored[uuid]["moved_at"] = seconds(row.updated_at)
    return stored


def _state_fields(instance: Any, features: list[str]) -> dict[str, Any]:
    """Returns the fields of an entry that say what an instance is doing, unless it just runs."""
    fields: dict[str, Any] = {}
    if instance.vm_state != "active":
        fields["state"] = instance.vm_state
    # A build goes through several tasks, and none is worth another report.
    if instance.task_state and instance.vm_state != "building":
        fields["task"] = instance.task_state
    if instance.vm_state in ("active", "paused") and instance.power_state in _NOT_RUNNING:
        fields["features"] = [*features, "dead_guest"]
    return fields


def _is_small_enough(entries: list[dict[str, Any]]) -> bool:
    """Checks the size, since tenants write the hints and must not make a report too large."""
    with contextlib.suppress(InvalidRequest):
        return size_as_json(entries, "instances") < MAX_REPORT_BYTES // 2
    return False


def _with_group_only(entry: dict[str, Any]) -> dict[str, Any]:
    """Drops all of an entry's request except its server group, which scheduling relies on."""
    group = entry.get("request", {}).get("group")
    return entry | {"request": group and {"group": group}}


def _is_arriving(instance: Any) -> bool:
    if instance.vm_state == "building":
        return instance.task_state in (None, "scheduling")
    return bool(instance.vm_state == "shelved_offloaded")


def _ends_of(move: Any) -> Iterator[tuple[NodeKey, _InstanceOnNode]]:
    """Yields the source and then the destination of a migration, as both hold resources.

    In a resize on the same node the two are one, and the destination's new flavor is listed.
    """
    old_flavor_id = move.old_instance_type_id or move.instance_type_id
    yield (move.source_compute, move.source_node), _InstanceOnNode(move, old_flavor_id)
    new_flavor_id = move.new_instance_type_id or move.instance_type_id
    arriving_at = (move.moved_at or datetime.max) if move.status in _STATUSES_BEFORE_CLAIM else None
    yield (move.dest_compute, move.dest_node), _InstanceOnNode(move, new_flavor_id, arriving_at)


def _image_properties(cell: sa.Connection, hosts: Collection[str]) -> dict[str, dict[str, Any]]:
    stored: dict[str, dict[str, str]] = defaultdict(dict)
    for uuid, key, value in queries.image_metadata_on(cell, hosts):
        stored[uuid][key.removeprefix("image_")] = value
    return {uuid: images.as_requested(values) for uuid, values in stored.items()}
