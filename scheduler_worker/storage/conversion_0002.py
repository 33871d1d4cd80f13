"""Turns the claims and holds of ledger revision 0001 into the records of revision 0002.

Both the migration and the reader of old `host export` files use it. It goes from JSON to JSON and
imports nothing from `model`, so that it keeps its meaning when the model changes.

Revision 0001 had no records for groups or slots. A claim listed the ids of its groups, a free slot
was a made-up claim, and the form of an id said what kind of group it was. This is the only place
where those ids are parsed. They stay the ids of their groups, as text with no meaning.
"""

import json
import re
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

Json = dict[str, Any]

# The claim had the slot of this hold, of the member at this position, and with this number.
_SLOT_ID = re.compile(r"rule:slot:(?P<hold>[^:]*):(?P<member>\d+):(?P<number>\d+)")
# The claim was under a rule of a stack.
_STACK_RULE_ID = re.compile(r"rule:stack:[^:]*:\d+:(?P<policy>.*):(?P<limit>\d+)")
# The claim was under a placement rule. The JSON list has the values of `_RULE_HINTS`.
_PLACEMENT_RULE_ID = re.compile(r"rule:(?P<hints>\[.*\])")
_RULE_HINTS = "valet_groups", "service_instance_id", "vnf_instance_id"
# The members of all exclusivity rules of one level were also in one "umbrella" group.
_UMBRELLA_LEVELS = {"rule:host": "host", "rule:rack": "rack"}

_HARD_POLICIES = "affinity", "anti-affinity", "aggregate-affinity", "aggregate-anti-affinity"
_USAGE_FIELDS = (
    *("resources", "vcpus", "memory_mb", "disk_gb"),
    *("hardware", "project_id", "flavor_id", "host_type"),
)
_UNCHANGED_CLAIM_FIELDS = (
    *("id", "instance_uuid", "host", "node", "created_at", "expires_at", "labels"),
    *("origins", "in_place", "resources_seen_at", "instance_seen_at", "confirmed_at"),
    *("attempts", "request_digest", "report_timestamp", "allocation", "allocated_by"),
)
_UNCHANGED_HOLD_FIELDS = "id", "name", "project_id", "until", "is_open"
_SPEC_FIELDS = (
    *("flavor", "demand", "granular", "hardware", "image", "project_id", "user_id"),
    *("availability_zone", "hints", "group", "networks", "is_bfv", "metadata", "system_metadata"),
    *("destination", "ignore_hosts", "force_hosts", "force_nodes", "filter_names", "nova_spec"),
)


# These classes have only the old fields that the conversion must understand. Others are copied.


class _Claim(msgspec.Struct):
    id: str
    instance_uuid: str
    host: str
    node: str
    created_at: float
    resources: dict[str, int] = {}
    # This gave the scope of each of its groups, by the group's id.
    groups: dict[str, str] = {}
    # If this was set, the claim was no instance's, and stood for the free slot with this id.
    slot: str = ""
    # These two were the rule of its server group.
    policy: str | None = None
    max_server_per_host: int = 1


class _Flavor(msgspec.Struct):
    vcpus: int
    memory_mb: int
    root_gb: int = 0
    ephemeral_gb: int = 0
    id: str | None = None


class _Demand(msgspec.Struct):
    resources: dict[str, int] = {}
    resources_without_pcpu: dict[str, int] | None = None


class _ServerGroup(msgspec.Struct):
    id: str
    policy: str
    max_server_per_host: int = 1


class _Request(msgspec.Struct):
    flavor: _Flavor
    demand: _Demand
    hardware: Json | None = None
    project_id: str | None = None
    group: _ServerGroup | None = None
    is_bfv: bool = False
    ignore_hosts: list[str] = []
    tried: list[tuple[str, str | None]] = []


class _Member(msgspec.Struct):
    name: str
    count: int
    request: _Request
    groups: dict[str, str] = {}


class _StackRule(msgspec.Struct):
    members: list[str]
    policy: str
    scope: str | None = None
    max_server_per_host: int = 1


class _Hold(msgspec.Struct):
    id: str
    members: list[_Member]
    rules: list[_StackRule] = []


class _OldRecords(msgspec.Struct):
    claims: list[_Claim]
    holds: list[_Hold]


class _SlotKey(NamedTuple):
    hold_id: str
    # This is the position of its member in the hold.
    member: int
    number: int


class _Occupant(NamedTuple):
    """The old claim that had a slot."""

    claim: _Claim
    fields: Json
    group_ids: list[str]


class Converted(NamedTuple):
    claims: list[Json]
    groups: list[Json]
    holds: list[Json]
    slots: list[Json]


def convert(claims: list[Json], holds: list[Json]) -> Converted:
    """Raises ValueError if a record is not one that revision 0001 could have held."""
    try:
        old = msgspec.convert({"claims": claims, "holds": holds}, _OldRecords, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
    conversion = _Conversion(old.holds)
    # A group has the scope of its earliest claim, so the claims must come in the order of age.
    for claim, fields in sorted(zip(old.claims, claims, strict=True), key=_age):
        conversion.add_claim(claim, fields)
    for hold, fields in zip(old.holds, holds, strict=True):
        conversion.add_hold(hold, fields)
    return conversion.result()


def _age(pair: tuple[_Claim, Json]) -> tuple[float, str]:
    return pair[0].created_at, pair[0].id


class _Groups:
    """The new group records, pieced together from what each claim and hold says of them."""

    def __init__(self) -> None:
        self.by_id: dict[str, Json] = {}

    def add(self, scopes: dict[str, str], policy: str | None, limit: int) -> list[str]:
        """Note the groups of one claim or member, and return their ids.

        `policy` and `limit` are those of its server group.
        """
        ids = [id for id in scopes if id not in _UMBRELLA_LEVELS and not _SLOT_ID.fullmatch(id)]
        for id in ids:
            if id not in self.by_id:
                self.by_id[id] = _new_group(id, scopes[id])
            group = self.by_id[id]
            if group["kind"] == "server_group" and policy and _outranks(policy, group["policy"]):
                group.update(policy=policy, limit=max(limit, 1))
        for umbrella, level in _UMBRELLA_LEVELS.items():
            if umbrella not in scopes:
                continue
            rules = [id for id in ids if _PLACEMENT_RULE_ID.fullmatch(id) and scopes[id] == level]
            if len(rules) == 1:
                self.by_id[rules[0]]["policy"] = "exclusivity"
            else:
                # Nothing says which of the rules is the exclusive one, so the umbrella stays.
                self.by_id[umbrella] = _group(umbrella, "placement_rule", "exclusivity", level)
                ids.append(umbrella)
        return ids

    def add_stack_rule(self, hold: _Hold, position: int) -> Json:
        rule = hold.rules[position]
        id = f"rule:stack:{hold.id}:{position}:{rule.policy}:{rule.max_server_per_host}"
        return self.by_id.setdefault(id, _new_group(id, rule.scope or ""))


def _new_group(id: str, scope: str) -> Json:
    if match := _STACK_RULE_ID.fullmatch(id):
        # A hold could be stored with a limit of 0, although it could then not be read.
        limit = max(int(match["limit"]), 1)
        return _group(id, "stack_rule", match["policy"], scope) | {"limit": limit}
    if match := _PLACEMENT_RULE_ID.fullmatch(id):
        hints = dict(zip(_RULE_HINTS, json.loads(match["hints"]), strict=False))
        return _group(id, "placement_rule", "", scope) | {"hints": hints}
    return _group(id, "server_group", "", scope)


def _group(id: str, kind: str, policy: str, scope: str) -> Json:
    return {"id": id, "kind": kind, "policy": policy, "scope": _metadata_key(scope)}


def _metadata_key(scope: str | None) -> str:
    return "" if scope in (None, "host") else scope or ""


def _outranks(policy: str, known: str) -> bool:
    """If the members of a server group disagree, the first hard policy is the group's."""
    return not known or (policy in _HARD_POLICIES and known not in _HARD_POLICIES)


class _Conversion:
    def __init__(self, holds: list[_Hold]) -> None:
        self._old_holds = {hold.id: hold for hold in holds}
        self._groups = _Groups()
        self._occupants: dict[_SlotKey, _Occupant] = {}
        self._claims: list[Json] = []
        self._holds: list[Json] = []
        self._slots: list[Json] = []

    def result(self) -> Converted:
        return Converted(self._claims, [*self._groups.by_id.values()], self._holds, self._slots)

    def add_claim(self, claim: _Claim, fields: Json) -> None:
        key = next(_slot_keys([claim.slot, *claim.groups]), None)
        slot_id = self._slot_id(key) if key else None
        if claim.slot and not slot_id:
            return  # A free slot ends with its hold.
        group_ids = self._groups.add(claim.groups, claim.policy, claim.max_server_per_host)
        if key and slot_id:
            # An instance's claim wins over a free slot's. While it moves, its later claim wins.
            earlier = self._occupants.get(key)
            if not claim.slot or earlier is None or earlier.claim.slot:
                self._occupants[key] = _Occupant(claim, fields, group_ids)
        if not claim.slot:
            added = {
                "usage": _only(_USAGE_FIELDS, fields),
                "group_ids": group_ids,
                "hold_id": key.hold_id if key else None,
                "slot_id": slot_id,
                "owned_allocation": fields.get("loan"),
            }
            self._claims.append(_only(_UNCHANGED_CLAIM_FIELDS, fields) | _without_nulls(added))

    def add_hold(self, hold: _Hold, fields: Json) -> None:
        """Call it once all claims have been added."""
        rules: list[Json] = [
            {"members": rule.members, "group": self._groups.add_stack_rule(hold, position)}
            for position, rule in enumerate(hold.rules)
        ]
        members = []
        for position, member in enumerate(hold.members):
            group = member.request.group or _ServerGroup("", "")
            group_ids = self._groups.add(member.groups, group.policy, group.max_server_per_host)
            group_ids += [rule["group"]["id"] for rule in rules if member.name in rule["members"]]
            spec = _spec(member.request, fields["members"][position]["request"])
            members.append(
                {"name": member.name, "count": member.count, "spec": spec, "group_ids": group_ids}
            )
            keys = (_SlotKey(hold.id, position, number) for number in range(member.count))
            self._slots += [self._slot(key, member, group_ids) for key in keys]
        changed = {"members": members, "rules": rules, "is_stack": _is_stack(hold)}
        self._holds.append(_only(_UNCHANGED_HOLD_FIELDS, fields) | changed)

    def _slot_id(self, key: _SlotKey) -> str | None:
        """The id that `Hold.new_slot` gives the slot, or None if its hold has gone."""
        hold = self._old_holds.get(key.hold_id)
        if hold is None or key.member >= len(hold.members):
            return None
        identity = hold.id, hold.members[key.member].name, key.number
        return str(uuid.uuid5(uuid.NAMESPACE_OID, ascii(identity)))

    def _slot(self, key: _SlotKey, member: _Member, member_group_ids: list[str]) -> Json:
        slot: Json = {
            "id": self._slot_id(key),
            "hold_id": key.hold_id,
            "member": member.name,
            "number": key.number,
            "group_ids": member_group_ids,
        }
        if key not in self._occupants:
            return slot
        claim, fields, group_ids = self._occupants[key]
        slot |= {"node_key": [claim.host, claim.node], "placed_at": claim.created_at}
        slot |= _only(("labels", "report_timestamp"), fields)
        if claim.slot:
            return slot | {"usage": _only(_USAGE_FIELDS, fields), "group_ids": group_ids}
        # An instance may be smaller than its slot, which must be whole again when it is freed.
        usage = _usage_of(member.request, claim) | _only(("host_type",), fields)
        return slot | {"usage": usage, "instance_uuid": claim.instance_uuid}


def _slot_keys(group_ids: Iterable[str]) -> Iterator[_SlotKey]:
    for match in filter(None, map(_SLOT_ID.fullmatch, group_ids)):
        yield _SlotKey(match["hold"], int(match["member"]), int(match["number"]))


def _spec(request: _Request, fields: Json) -> Json:
    spec = _only(_SPEC_FIELDS, fields)
    spec["ignore_hosts"] = sorted({*request.ignore_hosts, *(host for host, _ in request.tried)})
    if request.group and request.group.max_server_per_host < 1:
        spec["group"] = spec["group"] | {"max_server_per_host": 1}
    return spec


def _usage_of(request: _Request, claim: _Claim) -> Json:
    """What the request takes from the node of this claim."""
    flavor, demand = request.flavor, request.demand
    resources = demand.resources
    # A node with no PCPU inventory counts dedicated CPUs as VCPU, as its claim then shows.
    if demand.resources_without_pcpu is not None and "PCPU" not in claim.resources:
        resources = demand.resources_without_pcpu
    usage = {
        "resources": resources,
        "vcpus": flavor.vcpus,
        "memory_mb": flavor.memory_mb,
        "disk_gb": flavor.ephemeral_gb + (0 if request.is_bfv else flavor.root_gb),
        "hardware": request.hardware,
        "project_id": request.project_id,
        "flavor_id": flavor.id,
    }
    return _without_nulls(usage)


def _is_stack(hold: _Hold) -> bool:
    """A plain hold has one member, and at most the rule that was made from its server group."""
    if len(hold.members) != 1 or len(hold.rules) > 1:
        return True
    if not hold.rules:
        return False
    member, rule = hold.members[0], hold.rules[0]
    if (group := member.request.group) is None:
        return True
    derived = group.policy, group.max_server_per_host, member.groups.get(group.id, "")
    return derived != (rule.policy, rule.max_server_per_host, _metadata_key(rule.scope))


def _only(names: Iterable[str], fields: Json) -> Json:
    return {name: fields[name] for name in names if name in fields}


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
