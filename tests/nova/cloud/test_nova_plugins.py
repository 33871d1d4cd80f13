"""Filters and weighers written for Nova, loaded unchanged into a running worker."""

import json
from pathlib import Path

import pytest

from scheduler_worker.client import Client, NoValidHost, Publisher
from tests.nova.cloud.settings import PROJECT, uuid_of
from tests.support import wire
from tests.support.builders import new_uuids, report
from tests.support.waiting import wait_until

SMALL = {"vcpus": 1, "memory_mb": 512}
PLUGINS = "tests.nova.cloud.site_plugins"


@pytest.fixture
def start(start_worker, transport_url):
    def start_with(config, reports, aggregates):
        start_worker(config, env={"PYTHONPATH": Path(__file__).parents[3]})
        publisher.sync_aggregates(aggregates)
        publisher.publish(reports)
        wait_until(lambda: client.status()["hosts"] == len(reports))
        return client

    with Client(transport_url) as client, Publisher(transport_url) as publisher:
        yield start_with


def recorded_spec(name, **changes):
    spec = wire.arguments(name)["spec_obj"]
    wire.fields(spec).update(changes)
    return spec


def passing(client, **request):
    return sorted(entry["host"] for entry in client.explain(**request)["ranking"])


def test_blazar_keeps_reserved_hosts_for_their_owner(start):
    config = {
        "filter_scheduler": {
            "available_filters": (
                "nova.scheduler.filters.all_filters",
                "blazarnova.scheduler.filters.blazar_filter.BlazarFilter",
            ),
            "enabled_filters": ["ComputeFilter", "BlazarFilter"],
        },
        # An option of Blazar's own, which it reads from Nova's global CONF.
        "blazar:physical:host": {"aggregate_freepool_name": "spare"},
    }
    lease = {"availability_zone": "blazar_lease", "blazar:owner": PROJECT}
    aggregates = [
        {"id": 1, "name": "spare", "hosts": ["pooled"]},
        {"id": 2, "name": "lease", "hosts": ["leased"], "metadata": lease},
    ]
    client = start(config, [report(name) for name in ("leased", "open", "pooled")], aggregates)
    hints = {"reservation": ["lease"]}

    assert passing(client, **SMALL) == ["open"]
    assert passing(client, spec=recorded_spec("boot")) == ["open"]
    assert client.select(spec=recorded_spec("boot", scheduler_hints=hints))[0].host == "leased"
    with pytest.raises(NoValidHost, match="BlazarFilter"):
        client.select(spec=recorded_spec("boot", scheduler_hints=hints, project_id="other"))


def test_plugins_see_novas_objects_and_the_earlier_picks(start, tmp_path):
    config = {
        "filter_scheduler": {
            "available_filters": f"{PLUGINS}.DumpingFilter",
            "enabled_filters": ["DumpingFilter"],
            "weight_classes": [f"{PLUGINS}.LateNameWeigher", "ServerGroupSoftAffinityWeigher"],
        },
        "site": {"dump_path": tmp_path / "dump"},
    }
    details = {
        "stats": {"num_instances": 0},
        "cpu_info": {"vendor": "Intel"},
        "metrics": {"cpu.percent": 12},
        "numa_cells": [{"id": 0, "memory": 1024, "pcpuset": [2, 3], "pinned_cpus": [2]}],
        "pci_device_pools": [{"count": 2, "numa_node": 0, "tags": {"dev_type": "type-PF"}}],
    }
    reports = [report(name, uuid=uuid_of(name), **details) for name in "abc"]
    shunned = {"id": 1, "hosts": ["c"], "metadata": {"late_name_multiplier": "-1"}}
    client = start(config, reports, [shunned])
    first, second = new_uuids(2)
    spec = recorded_spec("soft_affinity")
    wire.fields(wire.fields(spec)["instance_group"]).update(hosts=[], members=[first, second])

    chosen = client.select(spec=spec, instance_uuids=[first, second])

    assert [selection.host for selection in chosen] == ["b", "b"]
    seen = map(json.loads, (tmp_path / "dump").read_text().splitlines())
    assert {
        "uuid": uuid_of("b"),
        "free_ram_mb": 16384 - 1024,
        "disabled": False,
        "stats": {"num_instances": "0"},
        "vendor": "Intel",
        "instances": {first: PROJECT},
        "metrics": {"cpu.percent": 12},
        "free_pcpus": [3],
        "pci": [["type-PF", 2]],
        "instance_uuid": second,
        "memory_mb": 1024,
        "group_hosts": ["b"],
    } in list(seen)
    ranking = client.explain(spec=recorded_spec("soft_affinity"))["ranking"]
    weights = {entry["host"]: entry["weights"]["LateNameWeigher"] for entry in ranking}
    assert weights == {"a": 0, "b": 1, "c": -1}
