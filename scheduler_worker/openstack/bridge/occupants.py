"""Which instances a compute node's used figures include.

Nova gives an instance its host, or a migration its destination, and only then saves the node's
usage. To list the instance in between would end its claim while nothing else counts it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any, NamedTuple

from nova import objects

from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.bridge import queries
from scheduler_worker.wire.objects import DATA

_STATUSES_BEFORE_CLAIM = ("accepted", "pre-migrating")


class _Occupant(NamedTuple):
    instance: Any
    flavor_id: int | None
    # Set while the node may be in the middle of its claim: when that began, at the latest.
    arriving_at: datetime | None = None


class Occupants:
    """Read this before the nodes, so that their figures are never the older of the two."""

    def __init__(self, context: Any, hosts: Collection[str], with_images: bool) -> None:
        self._by_node: dict[NodeKey, list[_Occupant]] = defaultdict(list)
        for instance in queries.instances_on(context, hosts):
            arriving_at = instance.updated_at if _is_arriving(instance) else None
            occupant = _Occupant(instance, instance.instance_type_id, arriving_at)
            self._by_node[instance.host, instance.node].append(occupant)
        for move in queries.moves_touching(context, hosts):
            for key, occupant in _ends_of(move):
                self._by_node[key].append(occupant)
        self._images = _image_properties(context, hosts) if with_images else {}

    def counted_by(self, node: Any, listed_before: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The `instances` of the node's report. What was counted once stays counted."""
        counted = {(entry["uuid"], entry["flavor_id"]) for entry in listed_before}
        saved_at = (node.updated_at or node.created_at).replace(tzinfo=None)
        entries = {}
        for instance, flavor_id, arriving_at in self._by_node[node.host, node.hypervisor_hostname]:
            uuid = instance.uuid
            if arriving_at is None or arriving_at < saved_at or (uuid, flavor_id) in counted:
                entry = {"uuid": uuid, "project_id": instance.project_id, "flavor_id": flavor_id}
                if properties := self._images.get(uuid):
                    entry["image_properties"] = properties
                entries[uuid] = entry
        return [entries[uuid] for uuid in sorted(entries)]


def _is_arriving(instance: Any) -> bool:
    if instance.vm_state == "building":
        return instance.task_state in (None, "scheduling")
    return bool(instance.vm_state == "shelved_offloaded")


def _ends_of(move: Any) -> Iterator[tuple[NodeKey, _Occupant]]:
    """Both ends hold resources. The later wins where they are one node, in a resize in place."""
    old_flavor_id = move.old_instance_type_id or move.instance_type_id
    yield (move.source_compute, move.source_node), _Occupant(move, old_flavor_id)
    new_flavor_id = move.new_instance_type_id or move.instance_type_id
    arriving_at = (move.moved_at or datetime.max) if move.status in _STATUSES_BEFORE_CLAIM else None
    yield (move.dest_compute, move.dest_node), _Occupant(move, new_flavor_id, arriving_at)


def _image_properties(context: Any, hosts: Collection[str]) -> dict[str, dict[str, Any]]:
    """Each instance's, under the names and in the types that a request's image has."""
    stored: dict[str, dict[str, str]] = defaultdict(dict)
    for uuid, key, value in queries.image_metadata_on(context, hosts):
        stored[uuid][key.removeprefix("image_")] = value
    properties = {}
    for uuid, values in stored.items():
        try:
            parsed = objects.ImageMetaProps.from_dict(values)
        except ValueError:
            continue  # a value that this release of Nova no longer knows
        properties[uuid] = parsed.obj_to_primitive()[DATA]
    return properties
