"""An unmodified cloud of each release, driven through nova-api, with our scheduler alone."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.nova.cloud.seeding import Database
from tests.nova.cloud.settings import PROJECT, uuid_of
from tests.releases.admin import HOST, HOSTS, LARGE, SMALL
from tests.support.manage import manage
from tests.support.processes import Process, script
from tests.support.waiting import wait_until


def test_boot(admin):
    server = admin.boot()
    assert admin.held_by(server["id"]) == {server[HOST]: SMALL}


def test_the_bridge_is_listed_as_the_scheduler_at_the_clouds_version(admin):
    def states():
        listed = admin.nova("GET", "/os-services?binary=nova-scheduler")["services"]
        return [service["state"] for service in listed]

    wait_until(lambda: states() == ["up"], "the service to be up")
    records = Database(admin.cloud.databases["cell1"]).rows("services")
    assert len({record.version for record in records}) == 1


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


def test_a_vtpm_flavor_boots_on_a_host_with_the_traits_of_the_releases_libvirt_driver(admin):
    flavor = admin.flavor({"hw:tpm_version": "2.0", "hw:tpm_model": "tpm-crb"})
    servers = admin.boot_many(len(HOSTS), flavor)
    assert "compute1" not in {server[HOST] for server in servers}
    for server in servers:
        admin.delete(server)


def test_the_bridge_tells_the_worker_which_release_it_serves(admin):
    [conductor] = Database(admin.cloud.databases["cell1"]).rows("services", binary="nova-conductor")
    (node,) = admin.scheduler.show_host(HOSTS[0])
    assert node["report"]["nova_conductor_version"] == conductor.version


def test_child_providers(admin):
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


@pytest.mark.long
def test_a_held_stack_boots_in_a_full_cloud_and_keeps_its_rules(admin):
    admin.delete_servers()

    def is_all_free():
        return not any(x["resources"]["MEMORY_MB"]["used"] for x in admin.scheduler.list_hosts())

    # The fillers are sized by the workers' figures, so those must show the deletions.
    admin.wait_for_each_worker(is_all_free, "the hosts to be empty")
    sizes = {"db": 8192, "app": 4096, "web": 2048}
    stack = {
        "members": [
            {"name": name, "count": 2, "vcpus": 2, "memory_mb": ram, "root_gb": 10}
            for name, ram in sizes.items()
        ],
        "rules": [
            {"members": ["db"], "policy": "anti-affinity"},
            {"members": ["app", "web"], "policy": "affinity"},
        ],
    }
    admin.scheduler.create_hold("shop", stack=stack)
    fillers = []
    for host in admin.scheduler.list_hosts():
        ram = host["resources"]["MEMORY_MB"]
        # In halves: under overcommit, what is free is more than one instance may have.
        half = admin.flavor(ram=int(ram["limit"] - ram["used"]) // 2)
        fillers += admin.boot_many(2, half, host=host["host"])
    flavors = {name: admin.flavor(ram=ram) for name, ram in sizes.items()}
    assert "shop" not in admin.boot(flavors["web"], status="ERROR")["fault"]["message"]

    tiers = {name: admin.boot_many(2, flavors[name], {"hold": "shop"}) for name in reversed(sizes)}

    assert len({server[HOST] for server in tiers["db"]}) == 2
    assert len({server[HOST] for server in tiers["app"] + tiers["web"]}) == 1
    assert admin.scheduler.show_hold("shop")["taken"] == 6
    admin.scheduler.delete_hold("shop")
    for server in fillers:
        admin.delete(server)
    (third,) = set(HOSTS) - {server[HOST] for server in tiers["db"]}
    move = {"host": None, "block_migration": "auto"}
    admin.act(tiers["web"][0], "os-migrateLive", move)
    wait_until(lambda: admin.last_migration(tiers["web"][0])["status"] == "error")
    admin.act(tiers["db"][0], "os-migrateLive", move)
    wait_until(lambda: admin.last_migration(tiers["db"][0])["status"] == "completed")
    assert admin.settled(tiers["db"][0], "ACTIVE")[HOST] == third
    admin.delete_servers()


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


def test_a_forks_own_filter_sees_who_asks(admin):
    created = admin.nova("POST", "/os-aggregates", {"aggregate": {"name": "owned"}})["aggregate"]
    for action in (
        {"add_host": {"host": "compute2"}},
        {"set_metadata": {"metadata": {"owner": PROJECT}}},
    ):
        admin.nova("POST", f"/os-aggregates/{created['id']}/action", action)

    assert admin.boot(hints={"as_role": "reader", "favourite": "compute1"})[HOST] == "compute2"
    refused = admin.boot(hints={"as_role": "pilot"}, status="ERROR")
    assert "RoleFilter" in refused["fault"]["message"]


def test_all_weighers_includes_a_forks_own(admin):
    for host in HOSTS:
        request = {"vcpus": 1, "memory_mb": 1, "hints": {"favourite": host}}
        assert admin.scheduler.explain(**request)["ranking"][0]["host"] == host


def test_parallel_anti_affinity_boots_need_no_reschedule(admin):
    hints = admin.group_hint("anti-affinity")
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


@pytest.mark.long
def test_a_host_is_drained_by_an_apply_that_is_killed_and_run_again(admin, tmp_path):
    nova, (source, taken, free) = admin.nova, HOSTS
    admin.delete_servers()
    hints = admin.group_hint("anti-affinity")
    admin.boot(hints=hints, host=taken)
    apart = admin.boot(hints=hints, host=source)
    pinned = admin.boot(admin.flavor({"hw:cpu_policy": "dedicated"}), host=source)
    stopped = admin.boot(admin.flavor({"pci_passthrough:alias": "card:1"}), host=source)
    admin.wait_for_claims()

    (node,) = admin.scheduler.show_host(source)
    (entry,) = (each for each in node["report"]["instances"] if each["uuid"] == pinned["id"])
    assert (
        entry["pinned_cpus"] == node["report"]["numa_cells"][entry["numa_cells"][0]]["pinned_cpus"]
    )

    def drain():
        conf = admin.cloud.services["scheduler-worker"].command[1:]
        return json.loads(manage(*conf, "plan", "drain", source, "-f", "json").out)

    def plan_with(stuck):
        def when_so():
            plan = drain()
            return [each["instance"] for each in plan["stuck"]] == stuck and plan

        return wait_until(when_so, "the bridge to catch up")

    assert "only once it is stopped" in plan_with([stopped["id"]])["stuck"][0]["reason"]
    admin.act(stopped, "os-stop", status="SHUTOFF")
    (tmp_path / "plan").write_text(json.dumps(plan := plan_with([])))
    targets = {move["instance"]: move["to"] for move in plan["moves"]}
    assert (len(targets), targets[apart["id"]]) == (3, free)

    login = "--os-auth-type", "admin_token", "--os-endpoint", nova.url, "--os-token", "admin"
    apply = ["plan", "apply", str(tmp_path / "plan"), "--yes", *login]
    with Process([script("scheduler-manage"), *apply], tmp_path / "log") as first:
        first.wait_for_log("[1/3]")
        first.kill()
    [service] = nova("GET", f"/os-services?host={source}")["services"]
    try:
        status, out, err = manage(*apply)
        assert (status, service["status"]) == (0, "disabled"), out + err
        for server, state in (apart, "ACTIVE"), (pinned, "ACTIVE"), (stopped, "SHUTOFF"):
            assert admin.settled(server, state)[HOST] == targets[server["id"]]
            [migration] = nova("GET", f"/os-migrations?instance_uuid={server['id']}")["migrations"]
            assert migration["status"] in ("completed", "confirmed")
        wait_until(lambda: drain() == plan | {"moves": []}, "no plan")
    finally:
        nova("PUT", f"/os-services/{service['id']}", {"status": "enabled"})
        admin.wait_for_hosts(len(HOSTS))


def test_a_node_that_joins_an_aggregate_as_novas_manual_shows_is_noticed(admin):
    """Placement's microversion 1.2 does not raise the provider's generation."""
    aggregate = admin.nova("POST", "/os-aggregates", {"aggregate": {"name": "kept"}})["aggregate"]
    placement, path = admin.cloud.placement, f"/resource_providers/{uuid_of(HOSTS[0])}/aggregates"
    before = placement("GET", path)["aggregates"]

    def is_member():
        (node,) = admin.scheduler.show_host(HOSTS[0])
        return aggregate["uuid"] in node["report"]["placement_aggregates"]

    placement.send("PUT", path, json.dumps([*before, aggregate["uuid"]]), "placement 1.2")
    wait_until(is_member, "the node to join")
    placement.send("PUT", path, json.dumps(before), "placement 1.2")
    wait_until(lambda: not is_member(), "the node to leave")
