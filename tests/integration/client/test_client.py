"""A conductor that is not Nova, against a worker process."""

import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

from scheduler_worker.client import Group, InvalidRequest, NoValidHost, UnsupportedPolicyException
from tests.support.builders import report
from tests.support.waiting import DEADLINE, wait_until

SMALL = {"vcpus": 1, "memory_mb": 4096}


@pytest.fixture
def start_fleet(start_worker, client, publisher):
    def start(reports, config=None):
        worker = start_worker(config)
        publisher.publish(reports)
        wait_until(lambda: client.status()["hosts_up"] == len(reports), "the reports")
        return worker

    return start


def test_many_requests_are_decided_in_order_and_one_fails_alone(start_fleet, client):
    start_fleet([report("a", memory_mb=8192), report("b", memory_mb=4096)])
    large = SMALL | {"memory_mb": 8192}
    bad = [SMALL | {"vcpus": -1}, SMALL | {"ram": 1}, SMALL | {"project_id": object()}]

    results = client.select_many([large, *bad, large | {"request_id": "req-late"}, SMALL])

    first, *invalid, refused, last = results
    assert [each["selections"][0].host for each in (first, last)] == ["a", "b"]
    assert [each["error"] for each in invalid] == 3 * ["InvalidRequest"]
    assert refused["error"] == "NoValidHost"
    assert refused["reason"].startswith("There are not enough hosts available. MEMORY_MB")
    assert len(client.list_claims()) == 2
    (decision,) = wait_until(lambda: client.why("req-late")["decisions"])
    assert decision["outcome"] == "refused"
    assert client.why(last["selections"][0].instance_uuid)["decisions"][0]["ranking"]


def test_one_of_many_gets_the_selections_that_it_would_get_alone(start_fleet, client):
    start_fleet([report(host, labels={"availability_zone": f"zone-{host}"}) for host in "abcd"])
    request = SMALL | {"instance_uuids": ["vm-1", "vm-2"]}
    alone = client.select(**request)
    client.release(["vm-1", "vm-2"])

    assert client.select_many([request]) == [{"selections": alone}]
    assert [len(each.alternates) for each in alone] == [2, 2]


def test_too_many_requests_or_instances_in_one_call_claim_nothing(start_fleet, client):
    start_fleet([report("a")])
    for requests in 1001 * [SMALL], [SMALL, SMALL | {"count": 10_000}]:
        with pytest.raises(InvalidRequest, match="more than"):
            client.select_many(requests)
    with pytest.raises(TypeError, match="not one dict"):
        client.select_many(SMALL)
    assert client.select_many([]) == client.list_claims() == []


def test_a_claim_from_selection_to_report(start_fleet, client, publisher):
    start_fleet([report(host, labels={"availability_zone": "east"}) for host in "abc"])

    built, failed = client.select(**SMALL, count=2, availability_zone="east")
    assert [(each.host, each.node) for each in (built, failed)] == [("a", "a"), ("b", "b")]
    assert built.availability_zone == "east"
    assert [(each.host, each.instance_uuid) for each in built.alternates] == [
        ("c", built.instance_uuid)
    ]
    assert client.capacity(**SMALL)["instances"] == 10
    assert client.explain(**SMALL)["selected"] == ["c"]

    assert client.release(failed.instance_uuid) == 1
    assert [claim["instance_uuid"] for claim in client.list_claims()] == [built.instance_uuid]
    publisher.publish(report("a", memory_mb_used=4096, instances=[built.instance_uuid]))
    wait_until(lambda: not client.list_claims(), "the confirmation")
    assert client.capacity(**SMALL)["instances"] == 11


def test_keywords_steer_the_choice(start_fleet, client):
    arm = {"supported_instances": [["aarch64", "kvm", "hvm"]]}
    start_fleet(
        [
            report("a", labels={"rack": "1"}),
            report("b", labels={"rack": "1"}, traits=["CUSTOM_GOLD"]),
            report("c", labels={"rack": "2"}, **arm),
        ]
    )

    def hosts(**request):
        selections = client.select(**SMALL, **request)
        client.release(selection.instance_uuid for selection in selections)
        return [selection.host for selection in selections]

    assert hosts() == ["a"]
    assert hosts(ignore_hosts=["a"]) == ["b"]
    assert hosts(force_hosts=["c"]) == ["c"]
    assert hosts(extra_specs={"trait:CUSTOM_GOLD": "required"}) == ["b"]
    assert hosts(image_properties={"hw_architecture": "aarch64"}) == ["c"]
    assert hosts(root_gb=5000, is_bfv=True) == ["a"]
    assert hosts(count=2, group=Group("g", "affinity", hosts=["b"])) == ["b", "b"]
    assert hosts(count=2, group=Group("h", "anti-affinity", scope="rack")) == ["a", "c"]


def test_errors_arrive_as_themselves(start_fleet, client):
    worker = start_fleet([report("a")], {"filter_scheduler": {"enabled_filters": "ComputeFilter"}})

    with pytest.raises(NoValidHost) as refusal:
        client.select(vcpus=1, memory_mb=10**6, request_id="req-mine")
    assert "MEMORY_MB" in refusal.value.reason
    assert str(refusal.value).count("No valid host") == 1
    worker.wait_for_log("req-mine")
    with pytest.raises(InvalidRequest, match="memory_mb"):
        client.select(vcpus=1, memory_mb=-1)
    with pytest.raises(UnsupportedPolicyException):
        client.select(**SMALL, group=Group("g", "anti-affinity"))


def test_hosts_and_aggregates_are_kept_up(start_fleet, client, publisher):
    names = [f"cn-{number:04}" for number in range(2500)]
    start_fleet([report(name) for name in names])

    def aggregates():
        return {each["name"]: each["hosts"] for each in client.list_aggregates()}

    assert [host["host"] for host in client.list_hosts()] == names
    with pytest.raises(InvalidRequest, match="Left out 1 of 2499 nodes: node 1"):
        publisher.remove_nodes([("x", None), *((name, name) for name in names[2:])])
    wait_until(lambda: client.status()["hosts"] == 2, "the removal")

    publisher.sync_aggregates([{"name": "old", "hosts": {"cn-0000"}}])
    wait_until(lambda: aggregates() == {"old": ["cn-0000"]}, "the whole set")
    with pytest.raises(InvalidRequest, match="Left out 1 of 2 aggregates: name 'old': hosts"):
        publisher.sync_aggregates([{"name": "west"}, {"name": "old", "hosts": ["\udc80"]}])
    wait_until(lambda: aggregates() == {"old": ["cn-0000"], "west": []}, "the sound one")
    client.set_aggregate("west", hosts=["cn-0001"], metadata={"availability_zone": "west"})
    client.delete_aggregate("old")
    wait_until(lambda: aggregates() == {"west": ["cn-0001"]}, "the changes")
    assert client.show_host("cn-0001")[0]["zones"] == ["west"]


def test_sixty_parallel_calls_against_room_for_forty_place_forty(start_fleet, client):
    start_fleet([report(f"cn-{number}") for number in range(10)])

    def select(_):
        try:
            return client.select(**SMALL)[0].host
        except NoValidHost:
            return None

    with ThreadPoolExecutor(60) as pool:
        hosts = list(pool.map(select, range(60)))
    assert hosts.count(None) == 20
    assert all(hosts.count(f"cn-{number}") == 4 for number in range(10))


def test_a_publisher_outlives_its_workers_and_is_asked_by_the_next(start_fleet, publisher):
    worker = start_fleet([report("a")])
    assert worker.stop() == 0
    publisher.publish(report("a"))  # the exchange has gone with the last worker

    asked = queue.SimpleQueue()
    publisher.on_resync(lambda: asked.put(True))
    worker.start()
    assert asked.get(timeout=DEADLINE)
