"""How the bridge infers nova-scheduler's choice from Nova's databases and from Placement."""

import pytest
import sqlalchemy as sa

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.model.bridge import NovaCall
from scheduler_worker.openstack.bridge import tables
from scheduler_worker.openstack.bridge.database import db_time
from scheduler_worker.openstack.bridge.databases import CELL0, Databases
from scheduler_worker.openstack.bridge.nova_decisions import NovaDecisionEndpoint
from scheduler_worker.openstack.placement.api import Consumer
from tests.support.builders import load_conf
from tests.support.placement import Consumers

BEGAN = 1_800_000_000.5


def move(status, to=None, at=1, **columns):
    ends = {"source_compute": "a", "source_node": "a", "dest_compute": to, "dest_node": to}
    return {"status": status, "created_at": db_time(int(BEGAN) + at)} | ends | columns


MOVE = {"is_move": True}
# Each case has Nova's records and the hosts they imply: "" for a refusal, and None for not yet
# known.
CASES = {
    "silence": ({"cell": None}, None),
    "cell0": ({"cell": 0}, ""),
    "allocated, and not yet mapped": ({"cell": None, "held": {"vm": "b"}}, "b"),
    "half of a batch": ({"uuids": ("vm", "other"), "held": {"vm": "b"}}, None),
    "a whole batch": ({"uuids": ("vm", "other"), "held": {"vm": "b", "other": "a"}}, "ba"),
    "built and deleted": ({"host": "b"}, "b"),
    "built and moved on": ({"host": "b", "moves": [move("completed", "b")]}, "a"),
    "a move that shows its source": (
        MOVE | {"held": {"vm": "a"}, "moves": [move("accepted")]},
        None,
    ),
    "a refused move": (MOVE | {"held": {"vm": "a"}, "moves": [move("error")]}, ""),
    "a move that failed on its host": (MOVE | {"moves": [move("error", "b")]}, "b"),
    "an evacuation to a named host": (MOVE | {"moves": [move("accepted", dest_compute="b")]}, None),
    "after a refusal": (MOVE | {"moves": [move("error", at=0), move("migrating", "b")]}, "b"),
    "moved again since": (MOVE | {"moves": [move("done", "b"), move("done", "a", at=20)]}, "b"),
    "an unshelve after a refused move": (
        MOVE | {"held": {"vm": "b"}, "moves": [move("error", at=-2)]},
        "b",
    ),
}


@pytest.mark.parametrize(("traces", "hosts"), CASES.values(), ids=CASES)
def test_the_chosen_hosts_are_found_in_novas_records(tmp_path, traces, hosts):
    url, host = f"sqlite:///{tmp_path}/nova.db", traces.get("host")
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as nova:
        for schema in tables.API, tables.CELL:
            schema.create_all(nova)
        for table, rows in {
            tables.cell_mappings: [
                {"id": id, "uuid": uuid, "database_connection": url}
                for id, uuid in enumerate([CELL0, "cell1"])
            ],
            tables.instance_mappings: [{"instance_uuid": "vm", "cell_id": traces.get("cell", 1)}],
            tables.instances: [{"uuid": "vm", "host": host, "node": host}],
            tables.migrations: [
                row | {"id": id, "instance_uuid": "vm"}
                for id, row in enumerate(traces.get("moves", ()))
            ],
        }.items():
            for row in rows:
                nova.execute(table.insert().values(row))
    placement = Consumers()
    for uuid, node in traces.get("held", {}).items():
        placement.by_instance[uuid] = Consumer({"a child provider": {}, node: {}})
    databases = Databases(load_conf({"api_database": {"connection": url}}))
    endpoint = NovaDecisionEndpoint(placement, databases, {name: (name, name) for name in "ab"}.get)
    uuids, is_move = traces.get("uuids", ("vm",)), traces.get("is_move", False)

    outcome = endpoint.outcome({}, plain(NovaCall(uuids, is_move, frozenset(), BEGAN, BEGAN + 60)))

    assert outcome == (None if hosts is None else tuple((name, name) for name in hosts))
