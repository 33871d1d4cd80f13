"""The old records that a real ledger seldom has, and that the dumps therefore lack."""

import msgspec
import pytest

from scheduler_worker.model.groups import Group
from scheduler_worker.model.holds import Hold, Slot
from scheduler_worker.model.policies import Policy
from scheduler_worker.model.records import Claim
from scheduler_worker.storage.conversion_0002 import convert

SLOT = "rule:slot:h:0:0"
APART = {"id": "g", "policy": "anti-affinity"}


def claim(id, at=1.0, **fields):
    place = {"host": f"host-{id}", "node": f"node-{id}"}
    return {"id": id, "instance_uuid": "vm", **place, "created_at": at, "expires_at": 9.0} | fields


def hold(rules=(), groups=None, **request):
    request = {"flavor": {"vcpus": 4, "memory_mb": 4096}, "demand": {}} | request
    member = {"name": "vm", "count": 1, "request": request, "groups": groups or {}}
    return {"id": "h", "name": "hold", "members": [member], "rules": list(rules)}


def rule(policy="anti-affinity", **fields):
    return {"members": ["vm"], "policy": policy, **fields}


def converted(claims=(), holds=()):
    """The claims, groups, holds and slots, as a worker decodes them."""
    kinds = tuple[list[Claim], list[Group], list[Hold], list[Slot]]
    return msgspec.json.decode(msgspec.json.encode(convert([*claims], [*holds])), type=kinds)


def test_a_server_group_has_its_earliest_scope_and_its_first_hard_policy():
    _, groups, _, _ = converted(
        [
            claim("last", 4, groups={"g": ""}, policy="affinity"),
            claim("hard", 3, groups={"g": ""}, policy="anti-affinity", max_server_per_host=2),
            claim("soft", 2, groups={"g": ""}, policy="soft-affinity"),
            claim("first", 1, groups={"g": "rack"}),
        ]
    )

    assert groups == [Group("g", Policy.ANTI_AFFINITY, "rack", 2)]


def test_an_umbrella_marks_only_the_rule_of_its_own_level_as_exclusive():
    own, spread = 'rule:["own", "shop", "vnf-1"]', 'rule:["spread"]'
    hints = {"valet_groups": "own", "service_instance_id": "shop", "vnf_instance_id": "vnf-1"}

    (new,), groups, _, _ = converted(
        [claim("a", groups={"rule:rack": "rack", own: "rack", spread: "host"}, policy="affinity")]
    )

    assert new.group_ids == (own, spread)
    assert groups == [
        Group(own, Policy.EXCLUSIVITY, "rack", kind="placement_rule", hints=hints),
        Group(spread, Policy.UNKNOWN, kind="placement_rule", hints={"valet_groups": "spread"}),
    ]


def test_a_slot_is_where_its_moving_instance_went_last_and_keeps_its_members_size():
    demand = {"resources": {"PCPU": 4}, "resources_without_pcpu": {"VCPU": 4}}
    small = {"groups": {SLOT: ""}, "resources": {"VCPU": 1}, "vcpus": 1}
    old = [claim("to", 2, **small), claim("from", 1, **small), claim("free", 3, slot=SLOT)]

    claims, groups, (new,), (slot,) = converted(old, [hold(demand=demand)])

    assert (slot.node_key, slot.instance_uuid) == (("host-to", "node-to"), "vm")
    assert (slot.usage.resources, slot.usage.vcpus) == ({"VCPU": 4}, 4)
    assert slot.id == new.new_slots()[0].id
    assert [(each.hold_id, each.slot_id) for each in claims] == [("h", slot.id)] * 2
    assert groups == []


def test_of_a_hold_that_has_gone_only_the_instances_stay():
    old = [claim("taken", groups={SLOT: ""}), claim("free", slot=SLOT, groups={"g": ""})]

    (new,), *others = converted(old)

    assert (new.id, new.hold_id, new.slot_id) == ("taken", "h", None)
    assert others == [[], [], []]


def test_a_hold_with_a_limit_of_zero_opens_with_a_limit_of_one():
    zero = {"max_server_per_host": 0}

    _, groups, (new,), slots = converted(
        holds=[hold([rule(**zero)], {"g": ""}, group=APART | zero)]
    )

    assert [group.limit for group in groups] == [1, 1]
    assert new.members[0].spec.group.max_server_per_host == 1
    assert slots == new.new_slots()


def test_the_hosts_that_a_member_had_tried_stay_out():
    _, _, (new,), _ = converted(holds=[hold(ignore_hosts=["a"], tried=[["b", None], ["c", "c1"]])])

    assert new.members[0].spec.ignore_hosts == {"a", "b", "c"}


@pytest.mark.parametrize(
    ("old", "is_stack"),
    [
        (hold(), False),
        (hold([rule(scope="rack")], {"g": "rack"}, group=APART), False),
        (hold([rule(scope="rack")], {"g": ""}, group=APART), True),
        (hold([rule("affinity")], {"g": ""}, group=APART), True),
        (hold([rule()]), True),
    ],
)
def test_a_hold_is_plain_if_its_only_rule_came_from_its_server_group(old, is_stack):
    _, _, (new,), _ = converted(holds=[old])

    assert new.is_stack is is_stack
