"""A build that outlasts `claim_ttl`: kept behind Nova, renewed by other callers, or else logged."""

import pytest
import sqlalchemy as sa

from scheduler_worker.model.bridge import Heartbeat
from scheduler_worker.openstack.bridge import tables
from scheduler_worker.openstack.bridge.builds import BuildStatusEndpoint
from scheduler_worker.openstack.bridge.databases import CELL0, Databases
from scheduler_worker.service.monitoring.metrics import Metrics
from scheduler_worker.service.nova.builds import settle_overdue_claims
from scheduler_worker.state.snapshot import Snapshot
from tests.support.builders import Cloud, load_conf, new_uuids, report
from tests.support.hardware import cell

(VM,) = new_uuids(1)
TTL, DAY = 300, 86400
APART = {"instance_group": {"uuid": "pair", "policy": "anti-affinity"}}
PINNED = {"vcpus": 3, "extra_specs": {"hw:cpu_policy": "dedicated"}}


def host(**fields):
    return report("a", **{"cell_uuid": "cell1", "instances": []} | fields)


def hear_bridge(cloud, silent_cells=(), on_refresh=lambda: None):
    """A bridge beats, and will answer each request for a refresh."""
    bridges = cloud.scheduler.bridges

    def refresh(asker, asked_at):
        on_refresh()
        bridges.hear(Heartbeat(DAY, frozenset(silent_cells), {asker: asked_at}))

    cloud.on_asking_bridges = refresh
    bridges.hear(Heartbeat(DAY, frozenset(silent_cells)))


def outlast(cloud, is_under_way, seconds=TTL + 1):
    """Time passes, and Nova gives that answer. None stands for no answer."""
    cloud.wait(seconds)
    answer = {} if is_under_way is None else {VM: is_under_way}
    settle_overdue_claims(cloud.scheduler, lambda uuids: answer)
    cloud.scheduler.sync()


def claimed(cloud):
    return [claim.instance_uuid for claim in cloud.cache.claims.open()]


def expiries(cloud):
    registry = Metrics(cloud.scheduler).registry
    return registry.get_sample_value("scheduler_worker_claims_expired_total")


@pytest.mark.parametrize(
    ("asked", "fields"),
    [
        pytest.param({"memory_mb": 4096}, {"memory_mb": 4096}, id="room"),
        pytest.param(PINNED, {"numa_cells": [cell(n, dedicated=n + 2) for n in (0, 1)]}, id="cell"),
        pytest.param(APART, {}, id="group"),
    ],
)
def test_a_build_keeps_what_it_claimed_until_nova_gives_it_up(asked, fields, caplog):
    filters = ["ComputeFilter", "NUMATopologyFilter", "ServerGroupAntiAffinityFilter"]
    cloud = Cloud(host(**fields), enabled_filters=filters)
    hear_bridge(cloud)
    cloud.select(uuids=[VM], **asked)

    for _ in range(3):
        outlast(cloud, is_under_way=True)
        cloud.report(host(**fields))
        assert cloud.refusal(**asked)
    assert (expiries(cloud), caplog.messages) == (0, [])

    outlast(cloud, is_under_way=False)
    cloud.report(host(**fields))
    assert cloud.select(**asked) == ["a"]
    assert expiries(cloud) == 1


def test_a_build_that_ends_just_before_its_report_keeps_its_place_in_the_group():
    cloud = Cloud(host())
    hear_bridge(cloud, on_refresh=lambda: cloud.report(host(instances=[VM])))
    cloud.select(uuids=[VM], **APART)

    outlast(cloud, is_under_way=False)

    assert [claim.instance_uuid for claim in cloud.cache.members.of_group("pair")] == [VM]
    assert expiries(cloud) == 0


def test_a_worker_that_starts_late_ends_no_claim_before_it_has_asked(worker):
    first = worker(host())
    hear_bridge(first)
    first.select(uuids=[VM])

    restarted = worker()
    restarted.wait(10 * TTL)

    assert claimed(restarted) == [VM]
    snapshot = Snapshot.of(restarted.cache, restarted.clock())
    assert snapshot.restore(restarted.cache.fleet.settings).claims.open_count == 1


def test_a_renewal_by_one_worker_outranks_an_older_answer_to_another(worker):
    first, second = worker(host()), worker(host())
    hear_bridge(first)
    hear_bridge(second, on_refresh=lambda: first.scheduler.renew([VM]))
    first.select(uuids=[VM])

    outlast(second, is_under_way=False)

    assert claimed(second) == [VM]


@pytest.mark.parametrize(
    ("silent_cells", "answer"), [((), None), (["cell1"], False)], ids=["no answer", "silent cell"]
)
def test_a_claim_that_nova_cannot_speak_for_is_kept_for_forget_after(silent_cells, answer):
    cloud = Cloud(host())
    hear_bridge(cloud, silent_cells)
    cloud.select(uuids=[VM])

    outlast(cloud, answer, DAY)
    assert claimed(cloud) == [VM]
    outlast(cloud, answer)
    assert (claimed(cloud), expiries(cloud)) == ([], 1)


def test_a_host_that_is_not_novas_waits_for_no_bridge():
    cloud = Cloud(report("a"))
    hear_bridge(cloud)
    cloud.select(uuids=[VM])

    cloud.wait(TTL + 1)

    assert claimed(cloud) == []


def test_an_expiry_is_logged_and_counted_by_one_worker(worker, caplog):
    workers = first, second = worker(host()), worker(host())
    first.select(uuids=[VM])
    (built,) = new_uuids(1)
    first.select(uuids=[built])
    first.report(host(instances=[built]))
    second.scheduler.renew([VM])

    for each in workers:
        each.wait(10 * TTL)

    assert [expiries(each) for each in workers] == [1, 0]
    (line,) = caplog.messages
    assert f"The claim of instance {VM} on host 'a' has expired" in line


def test_a_renewal_counts_for_every_worker_and_names_the_instances_that_have_room(worker):
    first, second = (worker(host(instances=["running"])) for _ in range(2))
    first.select(uuids=[VM])
    first.wait(TTL - 1)

    assert second.scheduler.renew([VM, "unknown", "running"]) == [VM, "running"]

    first.wait(TTL - 1)
    assert claimed(first) == [VM]
    first.wait(2)
    assert second.scheduler.renew([VM]) == []


# What Nova's databases have of an instance, and whether that means that it is under way.
TRACES = {
    "with the conductor": ({"is_requested": True, "cell": None}, True),
    "waiting for its turn on the host": ({"vm_state": "building"}, True),
    "waiting to migrate": ({"vm_state": "active", "task_state": "migrating"}, True),
    "waiting to be resized": ({"vm_state": "stopped", "task_state": "resize_prep"}, True),
    "being unshelved": ({"vm_state": "shelved_offloaded", "task_state": "spawning"}, True),
    "back from a failed move": ({"vm_state": "active"}, False),
    "failed": ({"vm_state": "error"}, False),
    "deleted while it waited": ({"vm_state": "building", "deleted": 7}, False),
    "buried in cell0": ({"cell": 0}, False),
    "never asked of Nova": ({"cell": None}, False),
    "in a cell that cannot be read": ({"cell": 2}, None),
}


@pytest.mark.parametrize(("traces", "expected"), TRACES.values(), ids=TRACES)
def test_the_bridge_says_whether_an_instance_is_under_way(tmp_path, traces, expected):
    url, columns = f"sqlite:///{tmp_path}/nova.db", dict(traces)
    cells = {CELL0: url, "cell1": url, "cell2": f"sqlite:///{tmp_path}/gone/nova.db"}
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as nova:
        for schema in tables.API, tables.CELL:
            schema.create_all(nova)
        nova.exec_driver_sql("CREATE TABLE build_requests (instance_uuid)")
        if columns.pop("is_requested", False):
            nova.exec_driver_sql("INSERT INTO build_requests VALUES (?)", (VM,))
        for id, (uuid, connection) in enumerate(cells.items()):
            mapping = {"id": id, "uuid": uuid, "database_connection": connection}
            nova.execute(tables.cell_mappings.insert().values(mapping))
        mapping = {"instance_uuid": VM, "cell_id": columns.pop("cell", 1)}
        nova.execute(tables.instance_mappings.insert().values(mapping))
        if columns:
            nova.execute(tables.instances.insert().values({"uuid": VM, "deleted": 0} | columns))
    builds = BuildStatusEndpoint(Databases(load_conf({"api_database": {"connection": url}})))

    answer = builds.under_way({}, [VM, "other"])

    assert (answer.get(VM), answer["other"]) == (expected, False)
