"""Which parts of a request may be stored."""

import pytest
from msgspec.structs import replace

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.engine.catalogue import CONSTRAINTS, FILTERS, WEIGHERS, entry_points
from scheduler_worker.engine.drivers.solver_plugins import COSTS
from scheduler_worker.model.holds import Hold, Member
from scheduler_worker.plugin import HostFilter
from scheduler_worker.service.api.holds import HoldsApi
from scheduler_worker.service.holds.operations import Holds
from tests.support import wire
from tests.support.builders import Cloud, Service, instance, report, running
from tests.support.holds import Desk, member
from tests.support.wire import as_sent

RECORDED = [
    path.stem
    for path in sorted(wire.DIRECTORY.glob("*.json"))
    if '"spec_obj": {' in path.read_text()
]
KEYS = "os_distro", "os_password", "query", "tier", "valet_groups"


class TierFilter(HostFilter):
    hints = ("tier",)
    image_properties = ("tier",)

    def host_passes(self, host, request):
        return True


def kept_keys(cloud):
    """Those of the hints, the metadata and the image's properties."""
    pairs = dict.fromkeys(KEYS, "x")
    request = cloud.request(scheduler_hints=pairs, metadata=pairs, image=pairs)
    kept = cloud.scheduler.redactor().stored_spec(request.spec)
    assert cloud.reader.read(kept.nova_spec, request.instance_uuids).spec == kept
    return [" ".join(sorted(each)) for each in (kept.hints, kept.metadata, kept.image.properties)]


USUAL = ["query valet_groups", "valet_groups", "os_distro"]
WITH_TIER = ["query tier valet_groups", "tier valet_groups", "os_distro tier"]
WEIGHING = {"image_props_weight_multiplier": 1}
NAMERS = {
    "nobody": ({}, USUAL),
    "the operator": ({"config": {"scheduler": {"stored_keys": "tier"}}}, WITH_TIER),
    "a plug-in": (
        {"enabled_filters": ["tests.unit.service.test_redaction.TierFilter"]},
        [WITH_TIER[0], USUAL[1], WITH_TIER[2]],
    ),
    "a weigher that is off": ({"image_props_weight_setting": "tier=1"}, USUAL),
    "a weigher": (WEIGHING | {"image_props_weight_setting": "tier=1"}, [*USUAL[:2], WITH_TIER[2]]),
    "a weigher of every property": (WEIGHING, [*USUAL[:2], " ".join(KEYS)]),
}


@pytest.mark.parametrize(("options", "expected"), NAMERS.values(), ids=NAMERS)
def test_a_key_is_kept_only_if_something_names_it(options, expected):
    assert kept_keys(Cloud(**options)) == expected


def test_an_aggregate_or_a_label_names_a_key():
    assert kept_keys(Cloud(report("a", labels={"tier": "gold"}))) == WITH_TIER
    cloud = Cloud()
    cloud.aggregate("gold", ["yet-to-report"], tier="gold")
    assert kept_keys(cloud) == WITH_TIER


def test_the_hints_of_every_built_in_plug_in_are_kept_though_it_is_off():
    found = [
        x for kind in (FILTERS, WEIGHERS, CONSTRAINTS, COSTS) for x in entry_points(kind).values()
    ]
    classes = [each if isinstance(each, type) else each.load() for each in found]
    hints = {name: ["x"] for each in classes for name in getattr(each, "hints", ())}
    redactor = Cloud(enabled_filters=["ComputeFilter"]).scheduler.redactor()

    assert {"same_rack", "soft_same_host", "cidr"} <= hints.keys()
    assert redactor.spec({"scheduler_hints": hints}) == {"scheduler_hints": hints}


@pytest.mark.parametrize("name", RECORDED)
def test_what_is_kept_of_a_request_of_nova_asks_the_same(name):
    cloud, spec = Cloud(), wire.arguments(name)["spec_obj"]
    redactor = cloud.scheduler.redactor()
    whole, kept = (cloud.reader.read(each, ["id"]) for each in (spec, redactor.spec(spec)))
    assert replace(kept, nova_spec=None) == replace(whole, nova_spec=None)


def test_what_is_kept_of_a_reported_instance_asks_the_same():
    entry = instance(
        "web",
        vcpus=2,
        flavor_name="small",
        extra_specs={"hw:numa_nodes": "1", "acme:tier": "gold"},
        image_properties={"architecture": "x86_64", "trait:CUSTOM_A": "required"},
        hints={"same_host": ["db"]},
        spec={"pci_requests": [{"count": 1, "spec": [{"vendor_id": "10de"}]}]},
        entry={"movable": "it is shelved", "image_properties": {"hw_numa_cpus.0": "0"}},
    )
    given = read_report(running("a", entry, "db"), None)
    assert plain(Cloud().scheduler.redactor().report(given)) == as_sent(given)


def test_a_hold_of_an_earlier_release_is_exported_without_its_secrets():
    cloud = Cloud(report("a"))
    old = Hold(
        "id", "old", (Member("vm", 1, cloud.request(metadata={"admin_pass": "hunter2"}).spec),)
    )
    cloud.scheduler.committer.run(lambda draft: draft.add([old]))
    service = Service.of(cloud.scheduler)
    holds = Holds(cloud.scheduler, service.inspector, service.upkeep)

    (exported,) = HoldsApi(holds, cloud.reader).list_holds({}, detail=True)

    assert exported["members"][0]["spec"]["flavor"]["memory_mb"] == 1024
    assert "hunter2" not in str(exported)


def test_the_log_names_the_hints_that_a_hold_goes_without(caplog):
    cloud = Cloud(report("a"))
    Desk(cloud.scheduler, cloud.reader).create("sale", member(scheduler_hints={"pwd": "hunter2"}))
    assert "'sale' goes without the scheduler hints ['pwd']" in caplog.text
    assert "hunter2" not in caplog.text
