"""What the bridge reads in Nova's tables about how each instance can move."""

import json
import time
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from scheduler_worker.bus.wire.objects import versioned
from scheduler_worker.bus.wire.report import read_report
from scheduler_worker.openstack.bridge import queries, tables
from scheduler_worker.openstack.bridge.database import db_time
from scheduler_worker.openstack.bridge.instances import NodeInstances
from tests.support.builders import report
from tests.support.wire import as_sent

NOW = datetime(2030, 1, 1)
NODE = SimpleNamespace(host="a", hypervisor_hostname="a", updated_at=NOW)


class Nova:
    """One database with the tables of the API and of a cell, and one running instance."""

    def __init__(self, engine):
        self.engine = engine
        for schema in tables.API, tables.CELL:
            schema.create_all(engine)
        spec = {"flavor": {"vcpus": 1, "memory_mb": 512}}
        self.add(tables.request_specs, spec=json.dumps(spec))
        where = {"uuid": "vm", "host": "a", "node": "a", "deleted": 0}
        self.run(tables.instances.insert().values(vm_state="active", power_state=1, **where))

    def run(self, statement):
        with self.engine.begin() as connection:
            connection.execute(statement)

    def add(self, table, **values):
        self.run(table.insert().values(instance_uuid="vm", **values))

    def attach(self, data, deleted=0):
        row = {"connection_info": json.dumps({"data": data}), "updated_at": NOW}
        self.add(tables.block_device_mapping, id=1, deleted=deleted, **row)

    def entry(self):
        """Returns the instance's entry after a worker has read the report and exported it again."""
        with self.engine.connect() as cell:
            entries = NodeInstances(cell, self.engine, ["a"], False).counted_by(NODE, [])
        (entry,) = as_sent(read_report(report("a", instances=entries), None))["instances"]
        return {name: entry[name] for name in entry.keys() - {"uuid", "request", "movable"}}


@pytest.fixture
def nova(tmp_path):
    return Nova(sa.create_engine(f"sqlite:///{tmp_path}/nova.db", poolclass=sa.NullPool))


@pytest.mark.parametrize(
    ("value", "deleted", "expected"),
    [("False", 0, {"may_relieve": False}), ("false", 1, {}), ("true", 0, {})],
)
def test_an_entry_says_if_its_owner_has_opted_out_of_relief(nova, value, deleted, expected):
    nova.add(tables.instance_metadata, key="scheduler:relieve", value=value, deleted=deleted)
    assert nova.entry() == expected


@pytest.mark.parametrize(
    ("status", "source", "hours_ago", "is_told"),
    [
        ("completed", "b", 1, True),
        ("confirmed", "b", 1, True),
        ("confirmed", "a", 1, False),
        ("error", "b", 1, False),
        ("completed", "b", 25, False),
    ],
)
def test_an_entry_has_the_time_of_a_recent_move(nova, status, source, hours_ago, is_told):
    moved_at = int(time.time()) - 3600 * hours_ago
    route = {"source_compute": source, "dest_compute": "a"}
    nova.add(tables.migrations, status=status, updated_at=db_time(moved_at), deleted=0, **route)
    assert nova.entry() == ({"moved_at": moved_at} if is_told else {})


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"vm_state": "active"}, {}),
        ({"vm_state": "stopped", "power_state": 4}, {"state": "stopped"}),
        ({"task_state": "rebooting"}, {"task": "rebooting"}),
        ({"vm_state": "building", "task_state": "spawning"}, {"state": "building"}),
        ({"power_state": 0}, {"features": ["dead_guest"]}),
    ],
)
def test_an_entry_says_what_the_server_is_doing(nova, columns, expected):
    nova.run(tables.instances.update().values(**columns))
    assert nova.entry() == expected


@pytest.mark.parametrize(
    ("is_encrypted", "deleted", "expected"),
    [(True, 0, {"features": ["encrypted_volume"]}), (False, 0, {}), (True, 1, {})],
)
def test_an_encrypted_volume_counts_while_it_is_attached(nova, is_encrypted, deleted, expected):
    nova.attach({"encrypted": is_encrypted, "auth_password": "hunter2"}, deleted)
    assert nova.entry() == expected


def test_attaching_a_volume_has_the_host_read_again(nova):
    nova.attach({"encrypted": True})
    with nova.engine.connect() as cell:
        assert queries.hosts_changed(cell, NOW) == {"a"}
        assert queries.hosts_changed(cell, NOW + timedelta(seconds=1)) == set()


@pytest.mark.parametrize(
    ("port", "expected"),
    [
        ({"vnic_type": "vdpa"}, {"features": ["vdpa_port"]}),
        ({"vnic_type": "accelerator-direct-physical"}, {"features": ["accelerator_port"]}),
        ({"vnic_type": "direct", "network": {"label": '"vnic_type": "vdpa"'}}, {}),
    ],
)
def test_ports_that_bear_on_a_move_are_named(nova, port, expected):
    nova.add(tables.instance_info_caches, network_info=json.dumps([port]), deleted=0)
    assert nova.entry() == expected


def test_shares_are_read_where_the_release_has_them(nova):
    tables.share_mapping.create(nova.engine)
    nova.add(tables.share_mapping)
    assert nova.entry() == {"features": ["share"]}


def test_an_entry_has_the_guests_own_cpu_and_page_size(nova):
    flags = [
        versioned("VirtCPUFeature", "1.0", name=name, policy=policy)
        for name, policy in (("pcid", "require"), ("mpx", "disable"))
    ]
    cpu = versioned("VirtCPUModel", "1.0", mode="custom", model="Haswell", features=flags)
    cell = versioned("InstanceNUMACell", "1.6", id=1, pagesize=2048)
    topology = versioned("InstanceNUMATopology", "1.3", cells=[cell])
    nova.add(tables.instance_extra, vcpu_model=json.dumps(cpu), numa_topology=json.dumps(topology))
    assert nova.entry() == {
        "cpu_model": "Haswell",
        "cpu_flags": ["pcid"],
        "numa_cells": [1],
        "page_size_kb": 2048,
    }

    cpu = versioned("VirtCPUModel", "1.0", mode="host-model", model=None, features=[])
    nova.run(tables.instance_extra.update().values(vcpu_model=json.dumps(cpu)))
    assert nova.entry()["cpu_model"] == "host-model"
