"""`explain` and `capacity` say when they lack a fact that could change their answer."""

import json

import pytest

from scheduler_worker.model import providers
from tests.support.builders import spec
from tests.support.plans import host, manage_fleet, run_on_fleet

SMALL = "--vcpus", 1, "--ram", 512, "--disk", 40
PLACEMENT = {"ledger": {"claim_in_placement": True}}
ROUTED = {"scheduler": {"query_placement_for_routed_network_aggregates": True}}

pytestmark = pytest.mark.parametrize("command", ["explain", "capacity"])


def with_cards(name, **fields):
    own = {"supplies": [{"resource": x} for x in ("VCPU", "MEMORY_MB", "DISK_GB")]}
    cards = [{"supplies": [{"resource": "VGPU", "free": 2}], "ancestors": [0]}] * 2
    inventories = {"VGPU": {"total": 4}}
    return host(name, inventories=inventories, placement_providers=[own, *cards], **fields)


@pytest.mark.parametrize(
    ("tries", "fields", "status"), [(2, {}, 1), (2, {"enabled": False}, 0), (2000, {}, 0)]
)
def test_a_search_that_was_cut_short(tmp_path, monkeypatch, command, tries, fields, status):
    monkeypatch.setattr(providers, "MAX_DEAD_ENDS", tries)
    flags = command, *SMALL, "--property", "resources1:VGPU=2"
    result = manage_fleet(tmp_path, [with_cards("a", **fields)], *flags, config=PLACEMENT)
    assert (result.status, "providers of a was cut short" in result.err) == (status, bool(status))


@pytest.mark.parametrize(
    ("config", "ram", "status"), [(ROUTED, 512, 1), (ROUTED, 1 << 20, 0), ({}, 512, 0)]
)
def test_routed_networks_matter_only_if_it_seems_to_fit(tmp_path, command, config, ram, status):
    request = tmp_path / "request.json"
    request.write_text(json.dumps(spec(memory_mb=ram, requested_networks=[{"network_id": "n"}])))
    got, answer = run_on_fleet(tmp_path, [host("a")], command, "--request", request, config=config)
    assert (got, "Neutron" in str(answer.get("doubts"))) == (status, bool(status))


def test_an_export_from_before_pools_were_read(tmp_path, command):
    result = manage_fleet(tmp_path, [host("a", traits=["NOVA_SHARED_DISK_GB"])], command, *SMALL)
    assert result.status == 1 and "left in the shared pool of a" in result.err
