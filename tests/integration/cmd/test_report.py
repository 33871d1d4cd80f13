"""The page of `report`, in a real browser with no network."""

import json
import shlex

import pytest

from scheduler_worker.client import NoValidHost
from scheduler_worker.cmd.manage import stand_in
from scheduler_worker.cmd.manage.workers import Workers
from tests.support import made_up_cloud as cloud
from tests.support.builders import instance, report, running
from tests.support.manage import manage
from tests.support.plans import manage_fleet
from tests.support.waiting import wait_until

support = pytest.importorskip("tests.support.browser")

MARKUP = "</script><img src=x onerror=alert(1)><!--{{7*7}}&amp;'\""


@pytest.fixture(scope="module")
def browser():
    with support.chromium() as browser:
        yield browser


def page_of(folder, hosts, *flags, config=None):
    path = folder / "report.html"
    status, out, err = manage_fleet(folder, hosts, "report", "--html", path, *flags, config=config)
    assert status == 0, out + err
    return path


def table(page, section):
    rows = page.locator(f"#{section} tbody tr").all()
    return [[" ".join(x.split()) for x in row.locator("td").all_inner_texts()] for row in rows]


def found(page, query):
    page.fill("#search", query)
    return page.locator("#hosts tbody td:first-child").all_inner_texts()


@pytest.mark.parametrize("size", [12, 600, pytest.param(10_000, marks=pytest.mark.long)])
def test_a_cloud_of_any_size_can_be_seen_searched_and_sorted(browser, tmp_path, size):
    hosts = cloud.made_up_cloud(size)
    path = page_of(tmp_path, hosts)
    assert path.stat().st_size < 5_000_000

    with support.opened(browser, path) as page:
        assert page.locator("#map .cells i").count() == size
        assert page.locator("#map .zone h3").count() == len(cloud.ZONES)
        attention = page.inner_text("#attention")
        for words in "1 host is down", "plan evacuate cn-0004", "is broken", "cannot be lost: r03":
            assert words in attention
        assert table(page, "groups")[0] == [
            "payments-db",
            "anti-affinity by host",
            "1 of 2",
            cloud.CROWDED,
        ]
        assert page.locator("#map .at-risk h4 button").first.inner_text() == cloud.LARGE_RACK

        in_rack = [x["host"] for x in hosts if x["labels"]["rack"] == "r02"]
        assert found(page, "rack=r02") == in_rack
        assert page.locator("#map .cells i:not(.dim)").count() == len(in_rack)
        assert page.inner_text("#matches") == f"{len(in_rack)} of {size:,} hosts"
        assert found(page, "STATE=down") == [cloud.DOWN]
        assert found(page, "east fan") == [cloud.DISABLED]
        assert found(page, "no such thing") == []

        page.fill("#search", "")
        page.click("#hosts th:has-text('Instances')")
        most = max(len(x["instances"]) for x in hosts)
        assert table(page, "hosts")[0][4] == str(most)

        page.click("#measures button:has-text('Measured load')")
        page.click("#attention li:has-text('hot') button")
        hot = [x["host"] for x in hosts if x["load"]["cpu"] > 0.8 * x["vcpus"]]
        assert page.locator("#map i.fill-3:not(.dim)").count() == len(hot)
        page.locator("#map i.fill-3").first.click()
        assert page.inner_text("#host h2") == cloud.HOT
        assert f"{hosts[1]['vcpus_used']} of {4 * hosts[1]['vcpus']}" in page.inner_text("#host")


def test_an_instance_is_found_by_its_name(browser, tmp_path):
    hosts = cloud.made_up_cloud(12)
    wanted = hosts[4]["instances"][0]
    with support.opened(browser, page_of(tmp_path, hosts)) as page:
        assert found(page, wanted["name"]) == [hosts[4]["host"]]
        page.press("#search", "Enter")
        assert [wanted["name"], "r1.huge", wanted["uuid"]] in table(page, "host")


def test_the_room_is_that_of_capacity_and_can_be_sorted(browser, tmp_path, monkeypatch):
    # On a slow machine, a count would otherwise give way to an estimate.
    monkeypatch.setattr(stand_in, "_SECONDS_FOR_A_LIST", 3600)
    flavors, hosts = tmp_path / "flavors.json", cloud.made_up_cloud(12)
    flavors.write_text(json.dumps(cloud.flavor_list()))
    config = {"capacity": {"flavors_file": flavors}, "failover": {"scope": "host"}}
    more = "--add-hosts", 2, "--like", "cn-0001"
    asked = manage_fleet(
        tmp_path, hosts, "capacity", "--request", flavors, *more, "-f", "json", config=config
    )
    expected = sorted((each["instances"], each["flavor"]) for each in json.loads(asked.out))

    with support.opened(browser, page_of(tmp_path, hosts, *more, config=config)) as page:
        assert "with 2 more hosts like cn-0001" in page.inner_text(".supposed")
        assert "for a failure" in page.inner_text(".tiles")
        for _ in range(2):
            page.click("#room th:has-text('In all')")
        shown = [(int(row[1].replace(",", "")), row[0].split()[0]) for row in table(page, "room")]
    assert sorted(shown) == expected
    assert [count for count, _ in shown] == [count for count, _ in expected]


def test_it_sees_an_instance_in_the_wrong_zone_and_the_size_of_one_with_a_device(browser, tmp_path):
    config = {"pci": {"alias": '{"name": "gpu", "vendor_id": "10de", "product_id": "20b5"}'}}
    guests = [
        instance("db-1", availability_zone="east", entry={"name": "db-1"}),
        instance("gpu-1", flavor_name="g1", extra_specs={"pci_passthrough:alias": "gpu:1"}),
    ]
    hosts = [running("a", *guests), running("b", instance("db-10", entry={"name": "db-10"}))]
    with support.opened(browser, page_of(tmp_path, hosts, config=config)) as page:
        assert "1 instance is outside the zone that was asked for" in page.inner_text("#attention")
        assert (found(page, "db-"), found(page, "db-1")) == (["a", "b"], ["a"])
        page.press("#search", "Enter")
        assert ["", "g1", "gpu-1"] in table(page, "host")


def test_what_is_not_known_is_not_shown_as_safe(browser, tmp_path):
    full = {"memory_mb": 16384, "memory_mb_used": 16000}
    hosts = [{"host": x, "labels": {"rack": x}} | full for x in "ab"]
    with support.opened(browser, page_of(tmp_path, hosts)) as page:
        assert "For 2 racks it cannot be told" in page.inner_text("#failures")
        assert "could be lost" not in page.inner_text("#failures")
        assert "Some facts are lacking" in page.inner_text("#attention")


def test_hosts_with_no_rack_are_not_shown_as_safe(browser, tmp_path):
    hosts = [report(x, instances=[], labels={"rack": x}) for x in "ab"]
    hosts.append(running("loose", instance("db", 30_000), memory_mb=65536))
    with support.opened(browser, page_of(tmp_path, hosts)) as page:
        assert "no rack, and were not tried: loose." in page.inner_text("#failures")
        assert "1 host is in no rack" in page.inner_text("#attention")
        assert "Nothing needs attention" not in page.inner_text("#attention")


def test_the_commands_on_a_page_ask_about_the_fleet_that_it_shows(browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, what_if = tmp_path / "report.html", ("--ratio", "VCPU=2")
    out = manage_fleet(tmp_path, cloud.made_up_cloud(12), "report", "--html", path, *what_if).out
    assert out.startswith("This is a what-if: the cloud with a VCPU ratio of 2.\n")

    with support.opened(browser, path) as page:
        commands = page.locator("#attention code").all_inner_texts()
        overfull = found(page, "overfull=true")
        assert page.locator("#map i.fill-4").count() == len(overfull) > 0
    assert len(commands) > 5
    for command in commands:
        assert command.endswith("--ratio VCPU=2")
        assert manage(*shlex.split(command)[1:]).out, command
    (listing,) = (shlex.split(each)[1:] for each in commands if "overfull" in each)
    assert manage(*listing, "-f", "value", "-c", "host").out.split() == overfull


def test_it_fits_a_phone_where_a_search_brings_its_racks_into_view(browser, tmp_path):
    path = page_of(tmp_path, cloud.made_up_cloud(600))
    with support.opened(browser, path, viewport={"width": 375, "height": 700}) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        assert found(page, "cn-0599") == ["cn-0599"]
        assert page.locator("#map .rack:visible h4 button").all_inner_texts() == ["r30"]


def test_a_live_cloud_shows_its_refusals_holds_and_runs_and_names_stay_text(
    browser, site, tmp_path
):
    name = {part: f"{part}{MARKUP}" for part in ("host", "zone", "rack", "vm", "flavor", "group")}
    group = {"id": name["group"], "policy": "anti-affinity"}
    guests = [
        instance(
            f"{n}{MARKUP}", group=group, flavor_name=name["flavor"], entry={"name": name["vm"]}
        )
        for n in range(2)
    ]
    labels = {"rack": name["rack"], "availability_zone": name["zone"], MARKUP: "\u202e"}
    site.hosts(
        running(name["host"], *guests, labels=labels),
        report("off", enabled=False, disabled_reason=MARKUP),
    )
    site.worker()
    client = site.client()
    wait_until(lambda: client.status()["hosts"] == 2)
    client.create_hold(f"hold{MARKUP}", vcpus=1, memory_mb=2048, count=2)
    for uuid in "first", f"last{MARKUP}":
        with pytest.raises(NoValidHost):
            client.select(vcpus=1, memory_mb=99999, flavor_name=MARKUP, instance_uuids=[uuid])
    with Workers(site.conf(), 30, "scheduler") as workers:
        workers.take_turn("me", MARKUP, MARKUP)
        workers.create_maintenance("me", MARKUP, [name["host"], "off"], [])
        workers.update_maintenance(
            "me", MARKUP, [{"host": "off", "state": "failed", "reason": MARKUP}]
        )
    path = tmp_path / "report.html"
    status, out, err = manage("--config-file", *site.conf().config_file, "report", "--html", path)
    assert status == 0, out + err

    with support.opened(browser, path) as page:
        ((times, request, why),) = table(page, "refusals")
        assert (times, request.split(" 1 project")[0]) == ("2", MARKUP)
        assert "needs 99999 MiB of RAM" in why
        assert table(page, "holds")[0][:2] == [f"hold{MARKUP}", "2"]
        assert "4 GiB held" in page.inner_text(".tiles")
        assert f"off failed: {MARKUP}" in page.inner_text("#maintenance")
        assert table(page, "groups")[0][0] == name["group"]
        assert table(page, "hosts")[0][:4] == [name["host"], "up", name["zone"], name["rack"]]

        page.click("#map h4 button >> text=rack")
        assert page.inner_text("#matches") == "1 of 2 hosts"
        page.press("#search", "Enter")
        assert table(page, "host")[0] == [name["vm"], name["flavor"], f"0{MARKUP}"]
        assert rf"{MARKUP}=\u202e" in page.inner_text("#host")
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


@pytest.mark.parametrize("name", ["fleet.json", "absent/report.html"])
def test_a_bad_name_for_the_page_is_refused_before_the_work(tmp_path, name):
    with pytest.raises(SystemExit, match="2"):
        manage_fleet(tmp_path, [report("a")], "report", "--html", tmp_path / name)
    assert not (tmp_path / name).exists()
