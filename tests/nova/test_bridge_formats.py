"""The bridge reads what Nova has stored as Nova itself does."""

import json

import pytest
from nova import objects

from scheduler_worker.bus.wire.compute_node import read_compute_node
from scheduler_worker.openstack.bridge import images
from tests.support import wire

objects.register_all()


def as_text(properties):
    return {name: str(value) for name, value in properties.items()}


@pytest.mark.parametrize(
    "stored",
    [
        {"os_distro": "debian", "hw_numa_nodes": "2", "min_ram": "0", "description": "x"},
        {"architecture": "AMD64", "hypervisor_type": "QEMU", "vm_mode": "hv"},
        {"vmware_ostype": "old", "os_distro": "new", "owner_id": "p", "bdm_v2": "yes"},
        {"trait:CUSTOM_A": "required", "trait:CUSTOM_B": "forbidden", "traits_required": "x"},
        {
            name: "true"
            for name, field in objects.ImageMetaProps.fields.items()
            if isinstance(field, objects.fields.FlexibleBooleanField)
        },
    ],
)
def test_image_properties(stored):
    novas = objects.ImageMetaProps.from_dict(dict(stored)).to_dict()
    assert as_text(images.as_requested(stored)) == as_text(novas)


def test_metrics():
    common = {"timestamp": "2020-01-01T00:00:00", "source": "x"}
    entries = [
        common | {"name": name, "value": 0.29 if "percent" in name else 11 * 10**15}
        for name in objects.fields.MonitorMetricType.ALL
    ]
    row = wire.load("compute_node")["compute_nodes"] | {"metrics": json.dumps(entries)}
    novas = objects.MonitorMetricList.from_json(row["metrics"])
    assert read_compute_node(row, {})["metrics"] == {each.name: each.value for each in novas}
