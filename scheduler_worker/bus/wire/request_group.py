"""Reads the server group of a RequestSpec."""

from typing import Any

from scheduler_worker.bus.wire.objects import parse_object
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.policies import Policy
from scheduler_worker.model.spec import ServerGroup
from scheduler_worker.model.value import Count, Identifier, Value


class _Group(Value, frozen=True, rename={"stored_rules": "_rules"}):
    uuid: Identifier | None = None
    name: Identifier | None = None
    policy: Identifier | None = None
    policies: tuple[Identifier, ...] = ()
    members: frozenset[Identifier] = frozenset()
    hosts: frozenset[Identifier] = frozenset()
    nodes: frozenset[Identifier] = frozenset()
    rules: dict[Identifier, Any] = {}
    stored_rules: dict[Identifier, Any] = {}


def read_server_group(
    value: Any, hints: dict[str, tuple[str, ...]], first_instance: str
) -> ServerGroup | None:
    """Reads `instance_group`. The hints may supply the group's name and its scope."""
    if not value:
        return None
    group = parse_object(value, _Group, "instance_group")
    per_host = (group.stored_rules or group.rules).get("max_server_per_host", 1)
    name, scope = (
        parse(next(iter(hints.get(hint, ())), ""), Identifier, f"scheduler_hints.{hint}")
        for hint in ("group", "group_scope")
    )
    return ServerGroup(
        # With no name at all, the group binds only the instances of this request.
        id=group.uuid or name or group.name or first_instance,
        policy=Policy(group.policy or next(iter(group.policies), Policy.LEGACY)),
        members=group.members,
        hosts=group.hosts,
        nodes=group.nodes,
        max_server_per_host=parse(per_host, Count, "instance_group.max_server_per_host"),
        scope=scope or None,
    )
