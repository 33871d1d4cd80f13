"""Tests that a worker reads the client's keywords as the caller meant them."""

import subprocess
import sys

import pytest

from scheduler_worker.client import Group, InvalidRequest
from scheduler_worker.client.request import to_arguments
from tests.support import wire

SMALL = {"vcpus": 2, "memory_mb": 1024}


def test_a_lone_name_is_not_taken_for_its_letters():
    arguments = to_arguments(
        SMALL | {"instance_uuids": "one", "ignore_hosts": "cn-1", "hints": {"same_host": "two"}}
    )
    assert arguments["instance_uuids"] == ["one"]
    assert arguments["spec_obj"]["ignore_hosts"] == ["cn-1"]
    assert arguments["spec_obj"]["scheduler_hints"] == {"same_host": ["two"]}


def test_new_instances_join_their_group():
    group = Group("db", "anti-affinity", members=["old"], scope="rack")
    spec = to_arguments(SMALL | {"instance_uuids": ["new"], "group": group})["spec_obj"]
    assert spec["instance_group"]["members"] == ["new", "old"]
    assert spec["scheduler_hints"] == {"group_scope": ["rack"]}


def test_a_ready_made_spec_is_sent_as_it_is():
    recorded = wire.arguments("boot")
    arguments = to_arguments({"spec": recorded["spec_obj"]})
    assert arguments == {key: recorded[key] for key in ("spec_obj", "instance_uuids")}


def test_keywords_are_laid_over_a_spec_and_leave_the_original_alone():
    spec = wire.arguments("boot")["spec_obj"]
    arguments = to_arguments({"spec": spec, "memory_mb": 9, "count": 3})

    flavor = wire.fields(wire.fields(arguments["spec_obj"])["flavor"])
    assert (flavor["memory_mb"], flavor["vcpus"]) == (9, 2)
    assert len(set(arguments["instance_uuids"])) == 3
    assert spec == wire.arguments("boot")["spec_obj"]


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"count": 0}, InvalidRequest, "count must be from 1 to 10000"),
        ({"count": 10**12}, InvalidRequest, "count must be from 1 to 10000"),
        ({"instance_uuids": []}, InvalidRequest, "count must be from 1"),
        ({"count": 2, "instance_uuids": ["a"]}, InvalidRequest, "instance_uuids has 1"),
        ({"spec": [1]}, InvalidRequest, "spec: expected an object, not list"),
        ({"zone": "east"}, TypeError, "unknown keywords: zone"),
    ],
)
def test_a_bad_request_is_refused_before_it_is_sent(keywords, error, words):
    with pytest.raises(error, match=words):
        to_arguments(SMALL | keywords)


def test_a_conductor_does_not_pay_for_the_engine():
    code = "import sys, scheduler_worker.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "sqlalchemy", "scheduler_worker.engine"}.intersection(loaded)
