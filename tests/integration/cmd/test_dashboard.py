"""The metric of each flavor's room, and the dashboard and alert that are built on it."""

import contextlib
import json
import os
import re
import subprocess

import psutil
import pytest
import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families

from scheduler_worker.client import Client, NoValidHost, Publisher
from scheduler_worker.cmd.worker import room
from scheduler_worker.cmd.worker.main import load_config
from tests.support.builders import report
from tests.support.processes import hurry_descendants, is_alive
from tests.support.project import TOP
from tests.support.prometheus import Prometheus
from tests.support.servers import LOOPBACK, find_program, free_port
from tests.support.waiting import wait_until

DASHBOARD = json.loads((TOP / "etc/grafana-dashboard.json").read_text())
ALERTS = TOP / "etc/prometheus-alerts.yml"
FLAVORS = "name,vcpus,ram\nsmall,1,2048\nlarge,4,8192\ngiant,64,999999\n"
# This plug-in never finishes judging the flavor `large`, and says which process it is stuck in.
STUCK_FILTER = """
import os, pathlib, threading
from scheduler_worker.plugin import HostFilter

class StuckFilter(HostFilter):
    def host_passes(self, host, request):
        if request.flavor.name == "large":
            pathlib.Path(__file__).with_name("stuck").write_text(str(os.getpid()))
            threading.Event().wait()
        return True
"""


def queries():
    """Each is filled in as Grafana would, with "All" chosen for every variable."""
    values = {each["name"]: each.get("allValue") for each in DASHBOARD["templating"]["list"]}
    values["__rate_interval"] = "1m"
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            yield re.sub(r"\$(\w+)", lambda name: values[name[1]], target["expr"])


def days_left():
    (query,) = (each for each in queries() if each.startswith("clamp_max"))
    return query


def scrape(address, name):
    text = requests.get(f"http://{address}/metrics").text
    samples = (x for family in text_string_to_metric_families(text) for x in family.samples)
    return {
        tuple(x.labels.values()): x.value for x in samples if x.name == f"scheduler_worker_{name}"
    }


@pytest.fixture
def options(tmp_path, monkeypatch):
    # Beside other tests, a count of the lowest priority takes minutes.
    monkeypatch.setattr(room, "_LOWEST_PRIORITY", os.nice(0))
    monkeypatch.setattr(room, "_PAUSE_FACTOR", 0)
    monkeypatch.setattr(room, "_SHORTEST_PAUSE_SECONDS", 0.5)
    (tmp_path / "flavors.csv").write_text(FLAVORS)
    return {
        "prometheus": {"listen": f"{LOOPBACK}:{free_port()}"},
        "capacity": {"flavors_file": tmp_path / "flavors.csv"},
    }


def test_every_query_of_the_dashboard_returns_data(site, options):
    load = {"cpu": 1, "instances": {}}
    site.hosts(*(report(x, load=load, labels={"availability_zone": "east"}) for x in "abcd"))
    site.options |= options | {"failover": {"scope": "host"}}
    site.worker()
    client, address = site.client(), options["prometheus"]["listen"]

    with Prometheus.of_worker(address) as prometheus:
        # Of four hosts with 16 GiB, one is kept for a failure.
        wait_until(lambda: scrape(address, "room_instances").get(("small", "east")) == 24)
        wait_until(lambda: prometheus.query("scheduler_worker_room_instances"))
        client.create_hold("h", vcpus=4, memory_mb=8192)
        client.select(vcpus=1, memory_mb=2048)
        expected = {("small", "east"): 19, ("large", "east"): 4, ("giant", "east"): 0}
        wait_until(lambda: scrape(address, "room_instances") == expected)

        # A scrape that is late on a busy machine hides every series until the next one.
        def has_data(query):
            with contextlib.suppress(NoValidHost):
                client.select(vcpus=1, memory_mb=99999)
            return [x for x in prometheus.query(query) if x["value"][1] != "NaN"]

        assert len(list(queries())) > 15
        for query in queries():
            wait_until(lambda query=query: has_data(query), query)
        for variable in DASHBOARD["templating"]["list"][1:]:
            metric, label = re.fullmatch(
                r"label_values\((\w+), (\w+)\)", variable["query"]
            ).groups()
            series = wait_until(lambda metric=metric: has_data(metric), metric)
            assert series[0]["metric"][label]

        def running_out():
            days = prometheus.query(days_left())
            return {x["metric"]["flavor"] for x in days if float(x["value"][1]) < 1}

        wait_until(lambda: running_out() == {"small", "large"})


def test_a_bad_flavors_file_is_an_alert_and_leaves_no_old_figure(site, options, caplog):
    site.hosts(report("a"))
    site.options |= options | {"filter_scheduler": {"enabled_filters": "IoOpsFilter"}}
    site.worker()
    address, path = options["prometheus"]["listen"], options["capacity"]["flavors_file"]
    path.write_text("name,vcpus,ram\ntiny,1,512\n")
    # That is more than IoOpsFilter would let one request build at once.
    wait_until(lambda: scrape(address, "room_instances") == {("tiny", "nova"): 32})

    path.write_text("name,vcpus,ram\nsmall,one,2048\n")
    wait_until(lambda: scrape(address, "room_count_failing") == {(): 1})
    assert scrape(address, "room_instances") == {}
    wait_until(lambda: f"{path}, line 2: vcpus" in caplog.text)
    assert site.client().select(vcpus=1, memory_mb=512)


def test_a_reload_has_the_room_counted_again_at_once(site, options, monkeypatch):
    monkeypatch.setattr(room, "_SHORTEST_PAUSE_SECONDS", 3600)
    site.hosts(report("a"), report("b"))
    site.options |= options
    worker, address = site.worker(), options["prometheus"]["listen"]
    wait_until(lambda: worker.describe().status["hosts"] == 2)
    for sections, count in ({}, 16), ({"failover": {"scope": "host"}}, 8):
        worker.reload(load_config(["--config-file", *site.conf(**sections).config_file]))
        wait_until(lambda n=count: scrape(address, "room_instances").get(("small", "nova")) == n)
    assert scrape(address, "room_age_seconds")[()] > 0


def test_a_count_that_never_ends_holds_up_no_call(start_worker, transport_url, options, tmp_path):
    (tmp_path / "site_filters.py").write_text(STUCK_FILTER)
    filters = {"available_filters": "site_filters.StuckFilter", "enabled_filters": "StuckFilter"}
    worker = start_worker(options | {"filter_scheduler": filters}, env={"PYTHONPATH": tmp_path})
    with Publisher(transport_url) as publisher, Client(transport_url) as client:
        publisher.publish(report("a"))
        (counter,) = wait_until(psutil.Process(worker.pid).children, "the count")
        wait_until(lambda: counter.nice() == 19, "the lowest priority")
        hurry_descendants()
        wait_until(lambda: (tmp_path / "stuck").read_text() == str(counter.pid), ignore=OSError)
        assert client.select(vcpus=1, memory_mb=512)
        assert client.capacity(vcpus=1, memory_mb=8192)["instances"] == 1
    assert worker.stop() == 0
    assert not is_alive(counter)


@pytest.mark.parametrize(
    ("workers", "days", "fires"),
    [
        pytest.param(["1200-1x288"], 9.5, True, id="it shrinks by 96 a day"),
        pytest.param(["3168-1x288"], 30, False, id="there is a month left"),
        pytest.param(["500x288"], 365, False, id="it stays"),
        pytest.param(["500+1x288"], 365, False, id="it grows"),
        pytest.param(["0x288"], None, False, id="there never was any"),
        pytest.param(["_x280 1000-100x8"], 200 / 9600, False, id="two hours are no trend"),
        pytest.param(["1200-1x144", "_x145 1055-1x143"], 9.5, True, id="a worker was replaced"),
    ],
)
def test_the_days_that_are_left_and_their_alert(tmp_path, workers, days, fires):
    series = 'scheduler_worker_room_instances{{flavor="f",zone="z",instance="{}"}}'
    labels = '{flavor="f",zone="z"}'
    tests = {
        f"round({days_left()}, 0.5)": []
        if days is None
        else [{"labels": labels, "value": round(days * 2) / 2}],
        'count(ALERTS{alertname="SchedulerRoomRunningOut",alertstate="firing"})': [
            {"labels": "{}", "value": 1}
        ]
        * fires,
    }
    case = {
        "interval": "15m",
        "input_series": [{"series": series.format(n), "values": x} for n, x in enumerate(workers)],
        "promql_expr_test": [
            {"expr": query, "eval_time": "3d", "exp_samples": each} for query, each in tests.items()
        ],
    }
    content = {"rule_files": [str(ALERTS)], "evaluation_interval": "15m", "tests": [case]}
    (tmp_path / "test.yml").write_text(yaml.dump(content))
    subprocess.run([find_program("promtool"), "test", "rules", tmp_path / "test.yml"], check=True)
