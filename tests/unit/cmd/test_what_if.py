"""--add-hosts, --without and --ratio, on every command that takes them."""

import pytest

from scheduler_worker.planning import capacity
from tests.support import hardware
from tests.support.builders import instance, report
from tests.support.manage import manage
from tests.support.plans import host, manage_fleet, run_on_fleet

GB = 1024
LARGE = "--vcpus", 1, "--ram", 8 * GB
FULL = [host(name, instance(f"on-{name}", 16 * GB), rack=f"r-{name}") for name in "ab"]
ONE_MORE = "--add-hosts", 1, "--like", "a"


def room(folder, hosts, *flags, config=None):
    status, answer = run_on_fleet(folder, hosts, "capacity", *flags, config=config)
    assert status == 0, answer
    return answer["instances"]


def test_each_command_sees_the_added_host(tmp_path):
    assert room(tmp_path, FULL, *LARGE, *ONE_MORE) == 2
    assert run_on_fleet(tmp_path, FULL, "explain", *LARGE, *ONE_MORE)[1]["selected"] == ["a-new-1"]
    assert [run_on_fleet(tmp_path, FULL, "survive", *more)[0] for more in ((), ONE_MORE)] == [1, 0]
    _, plan = run_on_fleet(tmp_path, FULL, "plan", "drain", "b", *ONE_MORE)
    assert [move["to"] for move in plan["moves"]] == ["a-new-1"]
    (tmp_path / "boots.csv").write_text("vcpus,ram\n1,8192\n")
    _, (run,) = run_on_fleet(tmp_path, FULL, "simulate", tmp_path / "boots.csv", *ONE_MORE)
    assert run["placed"] == 1


def test_a_flag_may_stand_between_the_files_of_simulate(tmp_path):
    (tmp_path / "fleet.csv").write_text("host,memory_mb\na,1024\n")
    (tmp_path / "boots.csv").write_text("vcpus,ram\n1,1024\n")
    files = tmp_path / "fleet.csv", "--seed", 1, tmp_path / "boots.csv"
    assert manage("simulate", *files, "-f", "value", "-c", "placed").out == "1\n"


def test_a_copy_is_in_the_rack_of_its_model_and_so_fails_with_it(tmp_path):
    _, rows = run_on_fleet(tmp_path, FULL, "survive", "--scope", "rack", *ONE_MORE)
    assert {row["domain"]: row["homeless"] for row in rows} == {"r-a": 1, "r-b": 0}
    out = manage_fleet(tmp_path, FULL, "survive", "--scope", "rack", *ONE_MORE).out
    assert "give --into rack=NAME" in out


@pytest.mark.parametrize("key", ["rack", "zone"])
@pytest.mark.parametrize("by_aggregate", [False, True])
def test_copies_can_go_elsewhere_and_keep_their_other_metadata(tmp_path, key, by_aggregate):
    hosts, aggregates = [], []
    for name in "ab":
        metadata = {"rack": name, "availability_zone": name, "ssd": name}
        guest = instance(f"on-{name}", 16 * GB)
        hosts.append(host(name, guest) | ({} if by_aggregate else {"labels": metadata}))
        aggregates += [{"name": name, "hosts": [name], "metadata": metadata}] * by_aggregate
    fleet = {"hosts": hosts, "aggregates": aggregates}
    flags = *ONE_MORE, *ONE_MORE, "--into", f"{key}=new"

    status, rows = run_on_fleet(tmp_path, fleet, "survive", "--scope", key, *flags)
    assert (status, [row["domain"] for row in rows]) == (0, ["a", "b", "new"])
    _, rows = run_on_fleet(tmp_path, fleet, "host", "list", "--where", "ssd=a", *flags)
    place = ("new", ["a"]) if key == "rack" else ("a", ["new"])
    assert [(x["rack"], x["zones"]) for x in rows] == [("a", ["a"]), place, place]


def test_a_name_without_its_padding_is_taken_for_the_padded_one(tmp_path):
    hosts = [host("cmp-r1-01"), host("cmp-r1-19")]
    err = manage_fleet(tmp_path, hosts, "capacity", *LARGE, "--without", "cmp-r1-1").err
    assert "Did you mean 'cmp-r1-01'" in err


@pytest.mark.parametrize(
    ("model", "flags", "count"),
    [
        pytest.param(host("a", instance("x"), memory_mb_used=1536), (), 15, id="its own 512 MiB"),
        pytest.param(report("a", instances=["x"], memory_mb_used=9000), (), 16, id="no sizes"),
        pytest.param({"host": "a", "memory_mb": 4096, "memory_mb_used": 4000}, (), 4, id="a table"),
        pytest.param(
            report("a", enabled=False, outage="down", traits=["COMPUTE_STATUS_DISABLED"]),
            (),
            16,
            id="it is down",
        ),
        pytest.param(
            report("a", inventories={"VGPU": {"total": 3, "reserved": 1, "used": 2}}),
            ("--property", "resources:VGPU=1"),
            2,
            id="an inventory",
        ),
        pytest.param(
            report(
                "a",
                inventories={"VGPU": {"total": 4, "used": 3}},
                placement_providers=[
                    {"supplies": [{"resource": name} for name in ("VCPU", "MEMORY_MB")]},
                    *(
                        {"supplies": [{"resource": "VGPU", "free": n}], "ancestors": [0]}
                        for n in (0, 1)
                    ),
                ],
            ),
            ("--property", "resources1:VGPU=2"),
            2,
            id="two cards",
        ),
        pytest.param(
            report(
                "a",
                numa_cells=[hardware.cell(shared=8, memory=4096, memory_usage=4096)],
                ram_allocation_ratio=1,
            ),
            ("--property", "hw:numa_nodes=1"),
            4,
            id="NUMA cells",
        ),
    ],
)
def test_a_copy_is_up_and_empty(tmp_path, model, flags, count):
    config = {"filter_scheduler": {"enabled_filters": ["ComputeFilter", "NUMATopologyFilter"]}}
    replaced = *ONE_MORE, "--without", "a"
    assert (
        room(tmp_path, [model], "--vcpus", 1, "--ram", GB, *flags, *replaced, config=config)
        == count
    )


def test_copies_join_the_aggregates_of_their_model(tmp_path):
    zone = {"name": "z", "hosts": ["a"], "metadata": {"availability_zone": "east"}}
    fleet = {"hosts": FULL, "aggregates": [zone]}
    twice = *ONE_MORE, "--add-hosts", 2, "--like", "b", *ONE_MORE
    _, answer = run_on_fleet(tmp_path, fleet, "capacity", *LARGE, *twice)
    assert (answer["zones"], answer["before"]) == ({"east": 4, "nova": 4}, 0)


def test_hosts_are_left_out_by_name_or_by_label_and_so_are_their_instances(tmp_path):
    hosts = [
        host("a", instance("x", 8 * GB), rack="r1"),
        host("b", rack="r1"),
        host("c"),
        host("d"),
    ]
    flags = "--without", "rack=r1", "--without", "c"
    status, out, err = manage_fleet(tmp_path, hosts, "capacity", *LARGE, *flags)
    assert status == 0
    assert out.endswith(
        "There is room for 2 more. Without the change it is 7, so the change is -5.\n"
    )
    assert "also leaves out 1 instance." in err


def test_a_list_of_flavors_shows_what_a_ratio_would_give(tmp_path):
    (tmp_path / "flavors.csv").write_text("name,vcpus,ram\ncpu,16,1024\nram,1,8192\nno,1,99999\n")
    flags = "--request", tmp_path / "flavors.csv", "--ratio", "VCPU=6"
    out = manage_fleet(tmp_path, [report("a", cpu_allocation_ratio=4)], "capacity", *flags).out
    rows = [line.split()[:5] for line in out.splitlines()]
    assert rows[1:3] == [["cpu", "6", "4", "+2", "6"], ["ram", "2", "2", "+0", "2"]]
    assert "There is room for 2 of 3 flavors. There is none for no." in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--add-hosts", 2], "--add-hosts N and --like HOST together"),
        (["--like", "a"], "--add-hosts N and --like HOST together"),
        (["--add-hosts", 1, "--like", "c"], "No host is named 'c'"),
        (["--add-hosts", 10**9, "--like", "a"], "at most 250,000 nodes"),
        (["--into", "rack=r9"], "give --add-hosts N and --like HOST too"),
        ([*ONE_MORE, "--into", "rak=r9"], "Did you mean 'rack' for 'rak'?"),
        ([*ONE_MORE, "--into", "rack="], "rack needs a value"),
        (["--without", "rack=R-A"], "No host has rack=R-A. Did you mean 'r-a'"),
        (["--without", "r-a"], "Did you mean rack=r-a?"),
        (["--without", "a", "--without", "b"], "leaves no host"),
    ],
)
def test_a_mistake_is_named(tmp_path, flags, message):
    status, out, err = manage_fleet(tmp_path, FULL, "capacity", *LARGE, *flags)
    assert (status, out) == (1, "")
    assert message in err


@pytest.mark.parametrize("flags", [ONE_MORE, ("--without", "b"), ("--ratio", "VCPU=8")])
def test_a_supposed_fleet_is_never_applied(flags):
    status, _, err = manage("plan", "drain", "a", "--apply", *flags)
    assert (status, "goes by the real cloud" in err) == (1, True)


@pytest.mark.parametrize(
    "per_second", [0, 7, 10**6], ids=["estimated", "only one is exact", "exact"]
)
def test_beside_a_reserve_both_sides_are_counted_in_one_way(tmp_path, monkeypatch, per_second):
    monkeypatch.setattr(capacity, "_PLACED_PER_SECOND", per_second)
    hosts, config = (
        [host(x, memory_mb=64 * GB, vcpus=64) for x in "ab"],
        {"failover": {"scope": "host"}},
    )
    flags = "capacity", "--vcpus", 1, "--ram", GB, *ONE_MORE
    _, answer = run_on_fleet(tmp_path, hosts, *flags, config=config)
    assert (answer["before"], answer["instances"]) == (64, 128)
    about = "" if per_second > 7 else "about "
    out = manage_fleet(tmp_path, hosts, *flags, config=config).out
    assert f"it is {about}64, so the change is {about}+64." in " ".join(out.split())


@pytest.mark.parametrize("enforce", [True, False])
def test_a_count_is_said_to_leave_out_the_reserve_only_if_it_does(tmp_path, enforce):
    hosts, config = [host(x) for x in "ab"], {"failover": {"scope": "host", "enforce": enforce}}
    out = manage_fleet(tmp_path, hosts, "capacity", "--vcpus", 1, "--ram", GB, config=config).out
    assert ("besides the room that is kept" in out) == enforce


def test_a_host_that_lists_no_instances_has_none_whatever_its_last_count_was(tmp_path):
    hosts = [host("a", stats={"num_instances": 3})]
    _, (row,) = run_on_fleet(tmp_path, hosts, "host", "list")
    assert row["instances"] == 0


def test_a_copy_gets_back_the_devices_of_its_model_and_says_how_many_it_has(tmp_path):
    alias = '{"name": "nic", "vendor_id": "8086", "product_id": "1520"}'
    config = {
        "pci": {"alias": alias},
        "filter_scheduler": {"enabled_filters": "PciPassthroughFilter"},
    }
    guest = instance("x", extra_specs={"pci_passthrough:alias": "nic:3"})
    model = host("a", guest, pci_device_pools=[hardware.pool(1)])
    flags = "--vcpus", 1, "--ram", GB, "--property", "pci_passthrough:alias=nic:1", *ONE_MORE
    _, out, err = manage_fleet(tmp_path, [model], "capacity", *flags, config=config)
    assert "so the change is +4." in out
    assert "Each copy is given 4" in err


def test_survive_says_how_many_boots_it_leaves_out(tmp_path):
    times = {"created_at": 0, "expires_at": 1e10}
    claim = {"id": "c", "instance_uuid": "new", "host": "a", "node": "a", **times}
    fleet = {"format": 3, "hosts": [host("a"), host("b")], "claims": [claim]}
    assert "leaves out 1 boot that" in manage_fleet(tmp_path, fleet, "survive").out
