"""An upgrade from the first release, the time in which both run, and a rollback."""

import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from scheduler_worker.client import Group, NoValidHost
from tests.support.builders import report
from tests.support.domains import GROUP_FILTERS, POOL_FILTERS, of_type, profile, spare
from tests.support.first_release import FirstRelease, output_of
from tests.support.hardware import cell
from tests.support.manage import manage
from tests.support.processes import program, write_config
from tests.support.waiting import wait_until

SMALL = {"vcpus": 1, "memory_mb": 1024}
APART = Group("apart", "anti-affinity")
FILTERS = ["ComputeFilter", *GROUP_FILTERS, *POOL_FILTERS]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return FirstRelease(tmp_path_factory.mktemp("first-release"))


@pytest.fixture
def deploy(database_url, start_worker, tmp_path):
    """Start a worker of a release, or else of this checkout, on the test's one ledger."""
    config = {
        "ledger": {"connection": database_url, "claim_ttl": 3600, "timeout": 60},
        "host_cache": {"stale_after": 3600},
        "filter_scheduler": {"enabled_filters": FILTERS},
        "dynamic_aggregates": {"flavor_types": ["gv", "nv"]},
    }
    path = write_config(tmp_path / "db.conf", config)

    def deployed(release=None):
        output_of(*program("scheduler-manage", release), "--config-file", path, "db", "sync")
        return start_worker(config, release=release)

    return deployed


def on(*databases):
    return pytest.mark.parametrize("database_url", databases, indirect=True)


def zoned(host, zone, **fields):
    return report(host, labels={"availability_zone": zone}, **fields)


def pinned(vcpus):
    specs = {"hw:cpu_policy": "dedicated"}
    return SMALL | {"vcpus": vcpus, "extra_specs": specs, "availability_zone": "numa"}


def test_the_first_release_runs_its_own_code_and_plug_ins(old):
    paths = old.run_python(
        "import importlib.metadata, os, scheduler_worker\n"
        "print(scheduler_worker.__file__)\n"
        "for each in importlib.metadata.entry_points(group='scheduler_worker.filters'):\n"
        "    each.load()\n"
        "    print(os.path.abspath(each.dist.locate_file('')))"
    ).splitlines()

    assert len(paths) > 1
    assert all(path.startswith(str(old.directory)) for path in paths)


@on("sqlite", "postgresql", "mariadb")
@pytest.mark.parametrize("change", ["upgrade", "rollback"])
def test_one_release_opens_the_others_ledger_whole(old, deploy, client, publisher, change):
    before, after = (old, None) if change == "upgrade" else (None, old)
    types = dict.fromkeys(("gv", "nv"), profile(8, 8192, 100))
    fleet = {
        "plain": report("plain", memory_mb=4096),
        "left": zoned("left", "pair"),
        "right": zoned("right", "pair"),
        "numa": zoned("numa", "numa", numa_cells=[cell(0, dedicated=4), cell(1, dedicated=4)]),
        "spare": spare("spare", **types),
    }

    def publish():
        publisher.publish(fleet.values())
        wait_until(lambda: client.status()["hosts"] == len(fleet))

    def room(**request):
        return client.capacity(**SMALL | request)["instances"]

    def assert_all_is_known():
        claims = {claim["instance_uuid"]: claim["host"] for claim in client.list_claims()}
        assert claims == {each.instance_uuid: each.host for each in [unbuilt, *guests]}
        (aggregate,) = client.list_aggregates()
        assert (aggregate["name"], aggregate["hosts"]) == ("east", ["plain"])
        assert room(availability_zone="east") == 1
        # Only the ledger knows that the reported instance is in this group.
        assert room(availability_zone="pair", group=APART) == 1
        assert [room(extra_specs=of_type(name)) for name in types] == [8, 0]
        # Two CPUs are free, but in different cells.
        assert [room(**pinned(vcpus)) for vcpus in (1, 2)] == [2, 0]

    writer = deploy(before)
    client.set_aggregate("east", hosts=["plain"], metadata={"availability_zone": "east"})
    publish()
    wait_until(client.list_aggregates)
    (unbuilt,) = client.select(vcpus=1, memory_mb=3072, availability_zone="east")
    guests = client.select(**pinned(3), count=2)
    built = client.select(**SMALL, availability_zone="pair", group=APART)
    built += client.select(**SMALL, extra_specs=of_type("gv"))
    for each in built:
        fleet[each.host]["instances"] = [each.instance_uuid]
    # The first release confirms a spare's claim only at the second report that lists it.
    for _ in range(2):
        publish()
    wait_until(lambda: len(client.list_claims()) == 3)
    assert_all_is_known()
    assert writer.stop() == 0

    reader = deploy(after)
    publish()

    assert_all_is_known()
    with pytest.raises(NoValidHost):
        client.select(vcpus=1, memory_mb=2048, availability_zone="east")
    assert client.release(unbuilt.instance_uuid) == 1
    assert client.select(vcpus=1, memory_mb=4096, availability_zone="east")[0].host == "plain"
    assert complaints(reader) == []


def complaints(worker):
    """All but oslo.messaging's advice on its own defaults."""
    lines = re.findall(r"^.* (?:WARNING|ERROR|CRITICAL) .*", worker.log, re.MULTILINE)
    return [line for line in lines if "Quorum queues are disabled" not in line]


@on("sqlite", "postgresql")
def test_both_releases_serve_one_topic_from_one_ledger(old, deploy, client, publisher):
    workers = first, current = deploy(old), deploy()
    hosts = [f"host-{number}" for number in range(8)]

    def wait_until_both(condition):
        """The broker deals calls out in turn, and each worker names itself in its answer."""
        agreed = set()

        def ask():
            status = client.status()
            if condition(status):
                agreed.add(status["name"])
            return len(agreed) == len(workers)

        wait_until(ask, "both workers")

    def race(calls, **request):
        def select(_):
            try:
                return client.select(**SMALL, **request)
            except NoValidHost:
                return []

        with ThreadPoolExecutor(8) as callers:
            return [each for chosen in callers.map(select, range(calls)) for each in chosen]

    publisher.publish(report(host, memory_mb=4096) for host in hosts)
    wait_until_both(lambda status: status["hosts"] == len(hosts))

    members = race(16, group=APART, request_id="req-race")
    assert sorted(each.host for each in members) == hosts
    # Whichever worker made a claim, the other must confirm it and keep its place in the group.
    publisher.publish(
        report(each.host, memory_mb=4096, memory_mb_used=1024, instances=[each.instance_uuid])
        for each in members
    )
    wait_until_both(lambda status: status["claims"] == 0)
    assert race(4, group=APART) == []
    assert Counter(each.host for each in race(40)) == dict.fromkeys(hosts, 3)

    assert all("req-race" in worker.log for worker in workers)
    wait_until_both(lambda status: status["claims"] == 24)
    wait_until_both(lambda status: [list(w["problems"]) for w in status["workers"]] == [[], []])
    for release in old, None:
        command = *program("scheduler-manage", release), "--config-file", first.config_path
        shown = json.loads(output_of(*command, "status", "-f", "json"))
        assert [worker["health"] for worker in shown["workers"]] == ["ok", "ok"]
    assert complaints(current) == []
    assert current.stop() == 0
    wait_until(lambda: len(client.status()["workers"]) == 1)
    assert complaints(first) == []


@on("sqlite", "postgresql")
def test_the_first_release_gives_no_held_room_away(old, deploy, client, publisher):
    def publish(*instances):
        used = 1024 * len(instances)
        publisher.publish([report("a", memory_mb=4096, memory_mb_used=used, instances=instances)])
        wait_until(lambda: client.status()["hosts"] == 1)

    current = deploy()
    publish()
    client.create_hold("kept", count=3, **SMALL)
    (held,) = client.select(**SMALL, hints={"hold": "kept"})
    assert current.stop() == 0

    # It confirms the instance's claim, and in that drops every field that it does not know.
    first = deploy(old)
    publish(held.instance_uuid)
    wait_until(lambda: held.instance_uuid not in {x["instance_uuid"] for x in client.list_claims()})
    (other,) = client.select(**SMALL)
    current = deploy()
    publish(held.instance_uuid)
    wait_until(lambda: [w["status"]["hosts"] for w in client.status()["workers"]] == [1, 1])
    for _ in range(4):  # the broker deals calls out in turn
        with pytest.raises(NoValidHost):
            client.select(**SMALL)
    assert first.stop() == 0

    assert [client.show_hold("kept")[state] for state in ("free", "taken")] == [2, 1]
    assert len(client.select(**SMALL, count=2, hints={"hold": "kept"})) == 2
    publish(other.instance_uuid)
    wait_until(lambda: client.show_hold("kept")["free"] == 1)
    assert complaints(first) == complaints(current) == []


@on("sqlite")
def test_the_old_client_and_publisher_use_this_worker(old, deploy, transport_url):
    worker = deploy()
    source = """
import json, sys, time
from scheduler_worker.client import Client, Group, NoValidHost, Publisher

request = {"vcpus": 1, "memory_mb": 1024, "group": Group("apart", "anti-affinity")}
with Client(sys.argv[1]) as client, Publisher(sys.argv[1]) as publisher:
    publisher.publish({"host": host, "vcpus": 4, "memory_mb": 4096} for host in "ab")
    client.set_aggregate("both", hosts=["a", "b"])
    while len(client.list_hosts()) < 2 or not client.list_aggregates():
        time.sleep(0.05)
    seen = {"room": client.capacity(**request)["instances"]}
    seen["explained"] = sorted(client.explain(**request, count=2)["selected"])
    chosen = client.select(**request, count=2)
    seen["chosen"] = sorted(each.host for each in chosen)
    try:
        client.select(**request)
    except NoValidHost:
        seen["claims when refused"] = len(client.list_claims())
    seen["released"] = client.release(each.instance_uuid for each in chosen)
    seen["aggregates"] = client.show_host("a")[0]["aggregates"]
print(json.dumps(seen))
"""

    assert json.loads(old.run_python(source, transport_url)) == {
        "room": 2,
        "explained": ["a", "b"],
        "chosen": ["a", "b"],
        "claims when refused": 2,
        "released": 2,
        "aggregates": ["both"],
    }
    assert complaints(worker) == []


@on("sqlite")
def test_an_old_export_is_simulated_with_its_claims(old, deploy, client, publisher, tmp_path):
    worker = deploy(old)
    publisher.publish([report("a", memory_mb=4096), report("b", memory_mb=2048)])
    wait_until(lambda: client.status()["hosts"] == 2)
    client.select(vcpus=1, memory_mb=3072)
    export, requests = tmp_path / "export.json", tmp_path / "requests.csv"
    command = *old.program("scheduler-manage"), "--config-file", worker.config_path
    export.write_text(output_of(*command, "host", "export"))
    requests.write_text("vcpus,ram\n" + 10 * "1,1024\n")

    status, out, err = manage(*command[-2:], "simulate", export, requests, "-f", "json")

    assert status == 0, err
    assert json.loads(out)[0]["placed"] == 3
