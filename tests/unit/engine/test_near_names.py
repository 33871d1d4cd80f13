"""Suggestions for misspelt names, in capacity counts, explanations and refusals."""

import pytest

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.cmd.manage.narration import narrate
from scheduler_worker.service.inspector import Inspector
from tests.support.builders import Cloud, group, report

HOST = report(
    "a",
    labels={"availability_zone": "east", "rack": "r1"},
    traits=["CUSTOM_GOLD", "HW_CPU_X86_AVX512F"],
    inventories={"CUSTOM_WIDGET": {"total": 1}},
)


def scoped(scope):
    return {"instance_group": group("affinity"), "scheduler_hints": {"group_scope": scope}}


@pytest.fixture(scope="module")
def cloud():
    return Cloud(HOST)


@pytest.mark.parametrize(
    ("fields", "guess"),
    [
        ({"availability_zone": "East"}, "'east' for 'East'"),
        (scoped("Rack"), "'rack' for 'Rack'"),
        (scoped("availability-zone"), "'availability_zone' for 'availability-zone'"),
        ({"extra_specs": {"trait:custom_gold": "required"}}, "'CUSTOM_GOLD' for 'custom_gold'"),
        ({"extra_specs": {"resources:CUSTOM_WIGDET": "1"}}, "'CUSTOM_WIDGET' for 'CUSTOM_WIGDET'"),
        ({"availability_zone": "Eest"}, "'east' for 'Eest'"),
        ({"extra_specs": {"trait:GOLD": "required"}}, "'CUSTOM_GOLD' for 'GOLD'"),
        ({"availability_zone": "north"}, None),
        ({"availability_zone": "west"}, None),
        (scoped("room"), None),
        ({"extra_specs": {"trait:HW_CPU_X86_AVX512PF": "required"}}, None),
        ({"extra_specs": {"resources:CUSTOM_WIDGET": "2"}}, None),
    ],
)
def test_near_miss(cloud, fields, guess):
    inspector, request = Inspector(cloud.scheduler), cloud.request(**fields)
    counted = inspector.capacity(request)
    assert counted.instances == 0
    explanation = plain(inspector.explain(request))
    suggested = [f"{each['meant']!r} for {each['given']!r}" for each in explanation["suggestions"]]
    assert suggested == ([guess] if guess else [])
    told = narrate(explanation)[0]
    to_tenant = [cloud.refusal(**fields)] if "availability_zone" in fields else []
    for text in *to_tenant, counted.reason, explanation["refusal"], told:
        assert text.endswith(f" Did you mean {guess}?") if guess else "Did you mean" not in text


def test_a_name_that_reads_like_a_suggestion_is_not_taken_for_one(cloud):
    request = cloud.request(availability_zone="a Did you mean b")
    explanation = plain(Inspector(cloud.scheduler).explain(request))
    assert narrate(explanation)[0] == "The request would be refused."


def test_a_count_above_0_has_no_reason(cloud):
    counted = Inspector(cloud.scheduler).capacity(cloud.request())
    assert plain(counted).keys() == {"instances", "zones", "is_exact", "held"}
