"""A hold as `hold list` and `hold show` print it."""

from datetime import UTC, datetime
from typing import Any

from scheduler_worker.model.holds import NEVER, Hold, Slot
from scheduler_worker.state.cache import HostCache

Json = dict[str, Any]


def summary(hold: Hold, cache: HostCache) -> Json:
    free = sum(cache.slots.free_count((hold.id, member.name)) for member in hold.members)
    short = cache.slots.short_count(hold.id)
    until = datetime.fromtimestamp(hold.until, UTC).isoformat() if hold.until < NEVER else None
    return {
        "name": hold.name,
        "project_id": hold.project_id,
        "open": hold.is_open,
        "until": until,
        "free": free,
        "taken": hold.size - free - short,
        "short": short,
        "sizes": {member.name: member.spec.demand.resources for member in hold.members},
        "rules": list(map(str, hold.rules)),
    }


def describe(hold: Hold, cache: HostCache) -> Json:
    position = {member.name: at for at, member in enumerate(hold.members)}
    slots = sorted(cache.slots.of_hold(hold.id), key=lambda x: (position[x.member], x.number))
    return summary(hold, cache) | {"slots": [_slot(slot, cache) for slot in slots]}


def _slot(slot: Slot, cache: HostCache) -> Json:
    """A slot that is short shows no node. While its instance moves, a slot shows the new one."""
    state = cache.slots.state_of(slot)
    host, node = slot.node_key if slot.node_key and state != "short" else (None, None)
    return {
        "member": slot.member,
        "host": host,
        "node": node,
        "state": state,
        "instance": slot.instance_uuid,
    }
