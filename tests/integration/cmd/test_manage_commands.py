"""scheduler-manage against worker processes, through a real broker."""

import json
import urllib.request

import pytest

from scheduler_worker.client import Client, NoValidHost, Publisher
from tests.support.builders import new_uuids, report
from tests.support.hardware import cell
from tests.support.manage import manage
from tests.support.processes import Daemon, write_config
from tests.support.rabbitmq import RabbitMQ
from tests.support.servers import free_port
from tests.support.waiting import wait_until

FLEET = [
    report("cn-1", memory_mb=6144, labels={"rack": "r1"}, numa_cells=[cell(0, 16, memory=6144)]),
    report("cn-2", memory_mb=4096, labels={"rack": "r1", "availability_zone": "west"}),
    report("cn-3", enabled=False, disabled_reason="new\x1b[2J disks"),
]


class Site:
    """Two workers on one ledger."""

    def __init__(self, url, workers, port):
        self.url, self.workers, self.port = url, workers, port

    def run(self, *arguments):
        return manage("--config-file", self.workers[0].config_path, *arguments)

    def json(self, *arguments):
        status, out, err = self.run(*arguments, "-f", "json")
        assert status == 0, err
        return json.loads(out)

    def settled(self, condition, *arguments):
        """Calls go to the workers in turn, and both must have heard."""
        wait_until(lambda: all(condition(self.json(*arguments)) for _ in self.workers))


@pytest.fixture(scope="module")
def site(shared_server, tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("site"), free_port()
    common = {
        "ledger": {"connection": f"sqlite:///{directory}/ledger.sqlite"},
        "host_cache": {"stale_after": 3600},
    }
    first = common | {"prometheus": {"listen": f"127.0.0.1:{port}"}, "schedule": {"topic": "x"}}
    with (
        shared_server(RabbitMQ).virtual_host() as url,
        Daemon("scheduler-worker", directory / "one", url, first) as one,
        Daemon("scheduler-worker", directory / "two", url, common) as two,
    ):
        with Publisher(url) as publisher:
            publisher.publish(FLEET)
        site = Site(url, [one, two], port)
        # Until its next announcement, each may take the other for still warming up.
        wait_until(lambda: all(site.run("status").status == 0 for _ in site.workers))
        site.settled(lambda status: status["hosts"] == 3 and len(status["workers"]) == 2, "status")
        yield site


def test_status_shows_every_worker_and_the_queue(site):
    status = site.json("status")
    assert [worker["name"].partition(":")[0] for worker in status["workers"]] == ["one", "two"]
    assert {worker["health"] for worker in status["workers"]} == {"ok"}
    assert (status["hosts_up"], status["queue_depth"], status["queue_consumers"]) == (2, 0, 2)


def test_capacity_takes_a_list_of_flavors_as_openstack_prints_it(site, tmp_path):
    common = {"Disk": 1, "Ephemeral": 0, "VCPUs": 1, "Is Public": True, "RXTX Factor": 1.0}
    flavors = [
        {"ID": "1", "Name": "small", "RAM": 2048, "Swap": 0, "Properties": {}},
        {"ID": "2", "Name": "large", "RAM": 6144, "Swap": "", "Properties": ""},
        {"ID": "3", "Name": "gpu", "RAM": 1, "Properties": "a='b, c', resources:VGPU='1'"},
    ]
    (tmp_path / "flavors").write_text(json.dumps([each | common for each in flavors]))
    assert site.json("capacity", "--request", tmp_path / "flavors") == [
        {"flavor": "small", "instances": 5, "nova": 3, "west": 2},
        {"flavor": "large", "instances": 1, "nova": 1, "west": 0},
        {"flavor": "gpu", "instances": 0, "nova": 0, "west": 0},
    ]
    assert "ignoring" not in site.run("capacity", "--request", tmp_path / "flavors").err


def test_one_flavor_that_cannot_boot_counts_0_and_spoils_no_other_row(site, tmp_path):
    flavors = "Name,RAM,VCPUs,Properties\nold,1,1,pci_passthrough:alias='retired:1'\nsmall,2048,1,"
    (tmp_path / "flavors").write_text(flavors)
    old, small = site.json("capacity", "--request", tmp_path / "flavors")
    assert (old["instances"], old["west"], small["instances"], small["reason"]) == (0, 0, 5, None)
    assert "[pci] alias does not define 'retired'" in old["reason"]


def test_a_failed_boot_is_diagnosed_with_one_command_and_the_fix_works(site):
    (uuid,) = new_uuids(1)
    with Client(site.url) as client, pytest.raises(NoValidHost):
        client.select(vcpus=1, memory_mb=8192, instance_uuids=[uuid], request_id="req-boot")
    wait_until(lambda: any("Request req-boot: refused" in worker.log for worker in site.workers))

    for name in uuid, "req-boot":
        status, out, _ = site.run("explain", "--refused", name)
        assert status == 0
        assert "  MEMORY_MB      cn-1: has 6 GiB free, but the instance needs 8 GiB of RAM\n" in out
        assert r"  ComputeFilter  cn-3: is disabled: new\x1b[2J disks" in out
    assert "no refusal of req-other" in site.run("explain", "--refused", "req-other").err

    (selection,) = site.json("select", "--vcpus", 1, "--ram", 6144, "--instance", uuid)
    (claim,) = site.json("claim", "list")
    assert (selection["host"], claim["host"], claim["instance_uuid"]) == ("cn-1", "cn-1", uuid)
    assert [site.run("claim", "release", uuid).status for _ in range(2)] == [0, 1]


def test_a_request_may_come_from_a_file_and_flags_override_it(site, tmp_path):
    flavor = tmp_path / "flavor.json"
    flavor.write_text('{"name": "m1", "id": "7", "vcpus": 1, "ram": 2048, "disk": 1, "swap": ""}')
    capacity = site.json("capacity", "--request", flavor)
    assert (capacity["instances"], capacity["zones"]) == (5, {"nova": 3, "west": 2})
    apart = "--policy", "anti-affinity", "--scope", "rack"
    assert site.json("capacity", "--request", flavor, *apart)["instances"] == 1
    assert site.json("explain", "--request", flavor, "--ram", 5000)["selected"] == ["cn-1"]
    status, _, err = site.run("select", "--request", flavor, "--count", 6)
    finding, refusal = err.splitlines()
    assert (status, refusal[:24]) == (1, "No valid host was found.")
    assert "the section is spelt [scheduler]" in finding


def test_aggregates_are_changed_in_part(site):
    site.run("aggregate", "set", "fast", "--host", "cn-1", "--host", "cn-2", "--property", "a=1")
    site.settled(bool, "aggregate", "list")
    site.run("aggregate", "set", "fast", "--remove-host", "cn-2", "--zone", "east")
    site.settled(lambda listed: listed[0]["hosts"] == ["cn-1"], "aggregate", "list")
    assert site.json("aggregate", "list")[0]["metadata"] == {"a": "1", "availability_zone": "east"}
    assert site.json("host", "show", "cn-1")["zones"] == ["east"]
    listed = site.run("host", "list", "--availability-zone", "East")
    assert "Did you mean 'east' for 'East'?" in listed.err
    assert site.run("aggregate", "delete", "fast").status == 0
    site.settled(lambda listed: not listed, "aggregate", "list")
    assert site.run("aggregate", "delete", "fast").status == 1


def test_hosts_are_listed_and_paged(site):
    listed = site.run(
        "host", "list", "--state", "up", "-f", "value", "-c", "host", "-c", "ram_limit"
    )
    assert listed.out == "cn-1 6144\ncn-2 4096\n"
    assert "\x1b" not in site.run("host", "show", "cn-3").out
    with Client(site.url) as client:
        first = client._call("list_hosts", {"marker": None, "limit": 2})
        rest = client._call("list_hosts", {"marker": first[-1]["marker"], "limit": 2})
    assert [node["host"] for node in first + rest] == ["cn-1", "cn-2", "cn-3"]


def test_a_simulation_of_an_export_places_what_the_live_cache_has_room_for(site, tmp_path):
    (uuid,) = new_uuids(1)
    site.json("select", "--vcpus", 1, "--ram", 2048, "--instance", uuid)
    (tmp_path / "export.json").write_text(site.run("host", "export").out)
    room = site.json("capacity", "--vcpus", 1, "--ram", 1024)["instances"]
    site.run("claim", "release", uuid)
    (tmp_path / "requests.csv").write_text("vcpus,ram\n" + 20 * "1,1024\n")
    (result,) = site.json("simulate", tmp_path / "export.json", tmp_path / "requests.csv")
    assert result["placed"] == room == 8


def test_the_worker_logs_config_findings_and_serves_its_health(site):
    assert "[schedule] topic: is ignored: the section is spelt [scheduler]" in site.workers[0].log
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{site.port}/healthz") as health:
        assert health.read() == b"ok\n"
    with direct.open(f"http://127.0.0.1:{site.port}/metrics") as metrics:
        assert b'scheduler_worker_hosts{state="up"} 2.0' in metrics.read()


def test_with_no_worker_it_says_so_and_leaves_no_call_behind(transport_url, tmp_path):
    config = write_config(tmp_path / "a.conf", {"DEFAULT": {"transport_url": transport_url}})
    for command in ["select", "--vcpus", 1, "--ram", 1], ["status"]:
        assert manage("--config-file", config, *command) == (
            1,
            "",
            "No worker is taking calls on topic 'scheduler'. Calls waiting in its queue: 0.\n",
        )


def test_with_no_broker_it_says_so_and_keeps_the_password(tmp_path):
    url = f"rabbit://user:secret@127.0.0.1:{free_port()}/"
    config = write_config(tmp_path / "a.conf", {"DEFAULT": {"transport_url": url}})
    status, _, err = manage("--config-file", config, "status")
    assert (status, err.count("\n")) == (1, 1)
    assert err.startswith("Cannot use the message broker")
    assert "secret" not in err
