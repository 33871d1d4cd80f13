"""The estimate of the room beside the reserve, against placing instances until one is refused."""

import pytest

from scheduler_worker.cmd.manage.inputs.fleets import read_export
from scheduler_worker.cmd.manage.stand_in import StandIn
from scheduler_worker.planning import capacity
from tests.support.builders import load_conf
from tests.support.made_up_cloud import LARGE_RACK, made_up_cloud


@pytest.mark.parametrize("scope", ["host", "rack"])
@pytest.mark.parametrize(("vcpus", "gigabytes"), [(4, 8), (16, 16), (2, 64)])
def test_it_is_near_what_placing_finds(scope, vcpus, gigabytes, monkeypatch):
    hosts = [each for each in made_up_cloud(40) if each["labels"]["rack"] != LARGE_RACK]
    fleet = StandIn.of(load_conf({"failover": {"scope": scope}}), read_export([{"hosts": hosts}]))
    monkeypatch.setattr(capacity, "_SECONDS_WITH_RESERVE", 3600)
    exact = fleet.capacity(vcpus=vcpus, memory_mb=1024 * gigabytes)
    monkeypatch.setattr(capacity, "_PLACED_PER_SECOND", 0)
    estimate = fleet.capacity(vcpus=vcpus, memory_mb=1024 * gigabytes)

    assert (exact["is_exact"], estimate["is_exact"], estimate["is_estimate"]) == (True, False, True)
    assert estimate["instances"] == pytest.approx(exact["instances"], rel=0.12)
    assert estimate["zones"] == pytest.approx(exact["zones"], rel=0.2)
