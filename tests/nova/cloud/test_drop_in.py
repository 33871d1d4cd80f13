"""An unmodified Nova cloud, driven through nova-api, with the worker as its only scheduler."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from scheduler_worker.client import Client
from tests.nova.cloud.seeding import Providers
from tests.nova.cloud.settings import IMAGE, uuid_of
from tests.support.waiting import wait_until

HOSTS = ["compute1", "compute2", "compute3"]
HOST = "OS-EXT-SRV-ATTR:host"
SMALL = {"VCPU": 2, "MEMORY_MB": 1024, "DISK_GB": 10}
LARGE = SMALL | {"VCPU": 4}
FILTERS = (
    "Compute ComputeCapabilities ImageProperties ServerGroupAntiAffinity ServerGroupAffinity "
    "SameHost NUMATopology PciPassthrough"
)
CONFIG = {
    "DEFAULT": {"allow_resize_to_same_host": True},
    "scheduler": {"discover_hosts_in_cells_interval": 1},
    "filter_scheduler": {"enabled_filters": [f"{name}Filter" for name in FILTERS.split()]},
    "nova_bridge": {"poll_interval": 0.3},
}


class Admin:
    """Does through the APIs what a user would, and waits for each thing to end."""

    def __init__(self, cloud, scheduler):
        self.cloud, self.nova, self.scheduler = cloud, cloud.nova, scheduler
        self.held_by = Providers(cloud.placement).held_by

    def flavor(self, extra_specs=None, **sizes):
        flavor = {"name": uuid.uuid4().hex, "vcpus": 2, "ram": 1024, "disk": 10} | sizes
        flavor_id = self.nova("POST", "/flavors", {"flavor": flavor})["flavor"]["id"]
        if extra_specs:
            self.nova("POST", f"/flavors/{flavor_id}/os-extra_specs", {"extra_specs": extra_specs})
        return flavor_id

    def boot_many(self, count, flavor=None, hints=None, status="ACTIVE", **fields):
        server = {
            "name": "vm",
            "imageRef": IMAGE,
            "flavorRef": flavor or self.flavor(),
            "networks": "none",
            "min_count": count,
            "return_reservation_id": True,
        }
        body = {"server": server | fields, "os:scheduler_hints": hints or {}}
        reservation = self.nova("POST", "/servers", body)["reservation_id"]
        servers = self.nova("GET", f"/servers?reservation_id={reservation}")["servers"]
        assert len(servers) == count
        return [self.settled(server, status) for server in servers]

    def boot(self, *args, **fields):
        return self.boot_many(1, *args, **fields)[0]

    def act(self, server, action, arguments=None, status="ACTIVE"):
        self.nova("POST", f"/servers/{server['id']}/action", {action: arguments})
        return self.settled(server, status)

    def show(self, server):
        return self.nova("GET", f"/servers/{server['id']}")["server"]

    def settled(self, server, status):
        def when_still():
            found = self.show(server)
            is_busy = found["OS-EXT-STS:task_state"] or found["status"] == "BUILD"
            return (found["status"] == "ERROR" or not is_busy) and found

        found = wait_until(when_still, "the server to settle")
        assert found["status"] == status, found.get("fault")
        return found

    def confirm_resize(self, server):
        self.nova("POST", f"/servers/{server['id']}/action", {"confirmResize": None})
        wait_until(lambda: self.show(server)["status"] != "VERIFY_RESIZE")
        return self.settled(server, "ACTIVE")

    def last_migration(self, server):
        return self.nova("GET", f"/os-migrations?instance_uuid={server['id']}")["migrations"][0]

    def force_down(self, host):
        [service] = self.nova("GET", f"/os-services?host={host}")["services"]
        self.nova("PUT", f"/os-services/{service['id']}", {"forced_down": True})
        self.wait_for_hosts(len(HOSTS) - 1)

    def add_trait(self, host, trait):
        placement = self.cloud.placement
        placement("PUT", f"/traits/{trait}")
        traits = placement("GET", f"/resource_providers/{uuid_of(host)}/traits")["traits"]
        Providers(placement).set(host, "traits", [*traits, trait])
        self.wait_until_passes(host, extra_specs={f"trait:{trait}": "required"})

    def wait_until_passes(self, host, **request):
        """Until the worker would let a request have this host and no other."""

        def passing():
            ranking = self.scheduler.explain(vcpus=1, memory_mb=1, **request)["ranking"]
            return [entry["host"] for entry in ranking]

        wait_until(lambda: passing() == [host], f"{host} alone to pass")

    def wait_for_hosts(self, count):
        self.cloud.wait_for(lambda: self.scheduler.status()["hosts_up"] == count, "the hosts")

    def wait_for_claims(self):
        """They last for minutes unless the bridge's reports confirm them."""
        wait_until(lambda: not self.scheduler.status()["claims"], "the claims to be confirmed")

    def delete_servers(self):
        for server in self.nova("GET", "/servers")["servers"]:
            self.nova("DELETE", f"/servers/{server['id']}")
        wait_until(lambda: not self.nova("GET", "/servers")["servers"], "the deletions")


@pytest.fixture(scope="module")
def running(new_cloud):
    cloud = new_cloud(CONFIG)
    cloud.start_control_plane()
    for command in ("scheduler-worker", "scheduler-nova-bridge"):
        daemon = cloud.daemon(command, command)
        cloud.callback(daemon.close)
        cloud.services[command] = daemon.start(wait=False)
    cloud.start_nova(HOSTS)
    admin = Admin(cloud, cloud.enter_context(Client(cloud.transport_url)))
    admin.wait_for_hosts(len(HOSTS))
    return admin


@pytest.fixture
def admin(running):
    yield running
    running.wait_for_claims()


def test_boot(admin):
    server = admin.boot()
    assert admin.held_by(server["id"]) == {server[HOST]: SMALL}


def test_the_bridge_is_listed_as_the_scheduler(admin):
    [service] = admin.nova("GET", "/os-services?binary=nova-scheduler")["services"]
    assert service["state"] == "up"


def test_multi_create(admin):
    servers = admin.boot_many(3)
    assert len({server[HOST] for server in servers}) > 1
    for server in servers:
        assert admin.held_by(server["id"]) == {server[HOST]: SMALL}


def test_zone(admin):
    zone = {"aggregate": {"name": "east", "availability_zone": "east"}}
    path = "/os-aggregates/{id}".format_map(admin.nova("POST", "/os-aggregates", zone)["aggregate"])
    admin.delete_servers()  # Nova lets only an empty host change its zone
    admin.nova("POST", f"{path}/action", {"add_host": {"host": "compute3"}})

    servers = admin.boot_many(2, availability_zone="east")

    assert [admin.held_by(server["id"]) for server in servers] == [{"compute3": SMALL}] * 2
    admin.delete_servers()
    admin.nova("POST", f"{path}/action", {"remove_host": {"host": "compute3"}})


def test_pinned_with_huge_pages_and_pci(admin):
    specs = {
        "hw:cpu_policy": "dedicated",
        "hw:mem_page_size": "2MB",
        "pci_passthrough:alias": "card:2",
    }
    server = admin.boot(admin.flavor(specs))
    assert admin.held_by(server["id"]) == {
        server[HOST]: {"PCPU": 2, "MEMORY_MB": 1024, "DISK_GB": 10}
    }


def test_granular_groups(admin):
    specs = {
        "resources1:CUSTOM_WIDGET": "1",
        "trait1:CUSTOM_RED": "required",
        "resources_B:CUSTOM_WIDGET": "2",
        "group_policy": "isolate",
    }
    server = admin.boot(admin.flavor(specs))
    host = server[HOST]
    assert admin.held_by(server["id"]) == {
        host: SMALL,
        f"{host}_red": {"CUSTOM_WIDGET": 1},
        f"{host}_blue": {"CUSTOM_WIDGET": 2},
    }


def test_a_child_providers_resource_with_no_group(admin):
    specs = {"resources:CUSTOM_WIDGET": "1", "trait:CUSTOM_BLUE": "required"}
    server = admin.boot(admin.flavor(specs))
    host = server[HOST]
    assert admin.held_by(server["id"]) == {host: SMALL, f"{host}_blue": {"CUSTOM_WIDGET": 1}}


def test_boot_from_volume(admin):
    volume = {
        "uuid": str(uuid.uuid4()),
        "source_type": "volume",
        "destination_type": "volume",
        "boot_index": 0,
    }
    server = admin.boot(imageRef="", block_device_mapping_v2=[volume])
    assert admin.held_by(server["id"]) == {server[HOST]: {"VCPU": 2, "MEMORY_MB": 1024}}


@pytest.mark.parametrize("in_place", [False, True])
def test_resize(admin, in_place):
    server = admin.boot()
    source = server[HOST]
    target = source if in_place else next(host for host in HOSTS if host != source)
    trait = f"CUSTOM_{target.upper()}_{in_place:d}"
    admin.add_trait(target, trait)
    flavor = admin.flavor({f"trait:{trait}": "required"}, vcpus=4)

    server = admin.act(server, "resize", {"flavorRef": flavor}, status="VERIFY_RESIZE")

    migration = admin.last_migration(server)["uuid"]
    assert (admin.held_by(server["id"]), admin.held_by(migration)) == (
        {target: LARGE},
        {source: SMALL},
    )
    admin.confirm_resize(server)
    wait_until(lambda: not admin.held_by(migration))
    assert admin.held_by(server["id"]) == {target: LARGE}


def test_cold_migration(admin):
    before = admin.boot()
    server = admin.confirm_resize(admin.act(before, "migrate", status="VERIFY_RESIZE"))
    assert server[HOST] != before[HOST]
    assert admin.held_by(server["id"]) == {server[HOST]: SMALL}


def test_live_migration(admin):
    before = admin.boot()
    admin.act(before, "os-migrateLive", {"host": None, "block_migration": "auto"})
    wait_until(lambda: admin.last_migration(before)["status"] == "completed")
    server = admin.settled(before, "ACTIVE")

    assert server[HOST] != before[HOST]
    assert admin.held_by(server["id"]) == {server[HOST]: SMALL}
    wait_until(lambda: not admin.held_by(admin.last_migration(server)["uuid"]))
    # Nova's own fanout names the old host here.
    admin.wait_until_passes(server[HOST], hints={"same_host": [server["id"]]})


def test_rebuild(admin):
    before, image = admin.boot(), str(uuid.uuid4())
    server = admin.act(before, "rebuild", {"imageRef": image})
    assert server["image"]["id"] == image
    assert admin.held_by(server["id"]) == {before[HOST]: SMALL}


def test_unshelve(admin):
    server = admin.boot()
    admin.nova("POST", f"/servers/{server['id']}/action", {"shelve": None})
    wait_until(lambda: not admin.held_by(server["id"]))
    wait_until(lambda: not admin.show(server)[HOST])
    admin.settled(server, "SHELVED_OFFLOADED")

    server = admin.act(server, "unshelve")

    assert admin.held_by(server["id"]) == {server[HOST]: SMALL}


def test_an_impossible_flavor_shows_our_reason(admin):
    server = admin.boot(admin.flavor(ram=1 << 20), status="ERROR")
    assert server["fault"]["message"].startswith("No valid host was found. There are not enough")
    assert "MEMORY_MB" in server["fault"]["message"]
    assert admin.held_by(server["id"]) == {}


def test_parallel_anti_affinity_boots_need_no_reschedule(admin):
    body = {"server_group": {"name": "apart", "policy": "anti-affinity"}}
    hints = {"group": admin.nova("POST", "/os-server-groups", body)["server_group"]["id"]}
    # Too small to change which host weighs most.
    flavor = admin.flavor(vcpus=1, ram=1, disk=1)

    with ThreadPoolExecutor(len(HOSTS)) as pool:
        servers = list(pool.map(lambda _: admin.boot(flavor, hints), HOSTS))

    assert sorted(server[HOST] for server in servers) == HOSTS
    for server in servers:
        path = f"/servers/{server['id']}/os-instance-actions"
        [action] = admin.nova("GET", path)["instanceActions"]
        events = admin.nova("GET", f"{path}/{action['request_id']}")["instanceAction"]["events"]
        assert [event["event"] for event in events] == ["compute__do_build_and_run_instance"]


def test_evacuation(admin):
    """Last, because Nova keeps the host down until its nova-compute has been restarted."""
    before = admin.boot()
    admin.force_down(before[HOST])

    admin.act(before, "evacuate", {})
    # Nova changes the server's host only after it has made the server active.
    wait_until(lambda: admin.last_migration(before)["status"] == "done")
    server = admin.show(before)

    assert server[HOST] != before[HOST]
    # The source's share stays until its nova-compute comes back and cleans up.
    assert admin.held_by(server["id"]) == {before[HOST]: SMALL, server[HOST]: SMALL}
