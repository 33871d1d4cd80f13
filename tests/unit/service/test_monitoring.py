"""The log of decisions, the metrics and the health check."""

import contextlib
import http.client
import logging
import re
import subprocess
from unittest import mock

import pytest
import yaml
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from scheduler_worker.cmd.worker.http import MonitoringServer
from scheduler_worker.model import bridge
from scheduler_worker.model.bridge import Heartbeat
from scheduler_worker.model.errors import ConfigError, NoValidHost, SchedulerUnavailable
from tests.support.builders import Cloud, load_conf, new_uuids, report, seeded_configuration
from tests.support.project import TOP
from tests.support.servers import find_program

ALERTS = TOP / "etc/prometheus-alerts.yml"


class Watched:
    def __init__(self):
        self.cloud = Cloud(report("cn-7", memory_mb=6144), report("cn-8\nforged", memory_mb=2048))
        self.journal = self.cloud.selector.observers.journal
        self.problems = []

    def select(self, through=None, **fields):
        request = replace(self.cloud.request(**fields), request_id="req-1")
        scheduler = self.cloud.scheduler
        with (
            contextlib.suppress(NoValidHost),
            mock.patch.object(scheduler, "select", through or scheduler.select),
        ):
            self.cloud.selector.select(request)

    def get(self, path):
        with contextlib.closing(http.client.HTTPConnection(*self.server.server_address)) as peer:
            peer.request("GET", path)
            response = peer.getresponse()
            return response.status, response.read().decode()

    def metrics(self):
        return {
            (sample.name.removeprefix("scheduler_worker_"), *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
        }


@pytest.fixture
def watched(caplog):
    it = Watched()
    caplog.clear()
    caplog.set_level(logging.INFO, "scheduler_worker.service.monitoring")
    it.server = MonitoringServer(("127.0.0.1", 0), it.journal.metrics, lambda: it.problems)
    yield it
    it.server.close()


def test_a_placement_is_logged_in_one_short_line(watched, caplog):
    uuids = new_uuids(7)
    watched.select(uuids=uuids, memory_mb=1)
    (line,) = caplog.messages
    assert line.startswith(f"Request req-1: placed {uuids[0]} on cn-7, ")
    assert " and 2 more in " in line


def test_the_log_has_the_detail_that_the_tenant_is_not_told(watched, caplog):
    watched.select(memory_mb=8192)
    (line,) = caplog.messages
    assert line.startswith("Request req-1: refused ")
    assert "MEMORY_MB=8192" in line
    assert line.endswith(
        "Nearest: cn-7: has 6 GiB free, but the instance needs 8 GiB of RAM; "
        r"cn-8\nforged: has 2 GiB free, but the instance needs 8 GiB of RAM."
    )
    assert "cn-" not in watched.cloud.refusal(memory_mb=8192)


def test_a_same_host_hint_with_its_filter_off_is_warned_of(watched, caplog):
    for _ in range(2):
        watched.select(scheduler_hints={"same_host": new_uuids(1)})
    (warning,) = (each.message for each in caplog.records if each.levelname == "WARNING")
    assert warning.endswith("is known to read the scheduler hint 'same_host'")
    assert watched.cloud.scheduler.status()["claims"] == 2


def test_an_extra_spec_that_is_passed_over_is_warned_of(watched, caplog):
    specs = {"resources:vgpu": "1", "trait:CUSTOM_A": "Required", "trait:CUSTOM_B": "forbidden"}
    for _ in range(2):
        watched.select(extra_specs=specs)
    resource, trait = (each.message for each in caplog.records if each.levelname == "WARNING")
    assert "req-1: ignoring the extra spec 'resources:vgpu' = '1': a resource class" in resource
    assert trait.endswith("'Required': a trait is required or forbidden")


def test_a_refused_request_is_recalled_by_its_id_or_an_instance(watched):
    placed, refused = new_uuids(1), new_uuids(2)
    watched.select(uuids=refused, memory_mb=8192)
    watched.select(uuids=placed)
    recall = watched.journal.refused_request
    assert recall("req-1") is recall(refused[1])
    assert recall("req-1").flavor.memory_mb == 8192
    assert recall(placed[0]) is None


def test_metrics(watched):
    def overloaded(request):
        raise SchedulerUnavailable("busy")

    cloud = watched.cloud
    cloud.wait(200)
    cloud.report(report("fresh"), report("off", enabled=False), report("dead", outage="down"))
    watched.select()
    watched.select(memory_mb=99999)
    for resource in "CUSTOM_A", "CUSTOM_B":
        watched.select(extra_specs={f"resources:{resource}": "1"})
    with pytest.raises(SchedulerUnavailable):
        watched.select(overloaded)
    expected = {
        ("decision_seconds_count",): 5,
        ("decisions_total", "placed"): 1,
        ("decisions_total", "refused"): 3,
        ("decisions_total", "unavailable"): 1,
        ("decisions_total", "error"): 0,
        ("refusals_total", "MEMORY_MB"): 1,
        ("refusals_total", "other resource"): 2,
        ("hosts", "up"): 1,
        ("hosts", "stale"): 2,
        ("hosts", "disabled"): 1,
        ("hosts", "down"): 1,
        ("report_age_seconds", "newest"): 0,
        ("report_age_seconds", "oldest"): 200,
        ("claims",): 1,
        ("conflicts_total",): 0,
        ("healthy",): 1,
    }
    metrics = watched.metrics()
    assert {key: metrics.get(key) for key in expected} == expected


def test_health(watched):
    assert watched.get("/healthz") == (200, "ok\n")
    watched.problems.append("The ledger is not answering.")
    assert watched.get("/healthz?verbose") == (503, "The ledger is not answering.\n")
    assert watched.metrics()["healthy",] == 0
    assert watched.get("/other")[0] == 404


def test_a_port_in_use_is_a_config_error(watched):
    with pytest.raises(ConfigError, match=r"\[prometheus\] listen: cannot use 127.0.0.1:"):
        MonitoringServer(watched.server.server_address, watched.journal.metrics, list)


def test_the_example_alerts_use_only_metrics_that_exist(watched):
    watched.select(memory_mb=99999)
    watched.cloud.scheduler.bridges.hear(Heartbeat(1, frozenset({"cell-1"}), load_fault=""))
    watched.cloud.scheduler.reconfigure(
        seeded_configuration(load_conf({"failover": {"scope": "host"}}))
    )
    watched.cloud.wait(0)
    rules = yaml.safe_load(ALERTS.read_text())
    expressions = " ".join(rule["expr"] for rule in rules["groups"][0]["rules"])
    used = set(re.findall(r"scheduler_worker_(\w+)", expressions))
    assert used
    # The dashboard's test sees that a whole worker exports these.
    of_the_room = {"room_instances", "room_count_failing"}
    assert used - of_the_room <= {name for name, *_ in watched.metrics()}


def test_a_bridge_that_goes_silent_and_its_silent_cells_are_metrics(watched, monkeypatch):
    assert ("bridge_up",) not in watched.metrics()

    watched.cloud.scheduler.bridges.hear(Heartbeat(60, frozenset({"cell-1"})))
    assert watched.metrics().items() >= {("bridge_up",): 1, ("cell_silent", "cell-1"): 1}.items()

    monkeypatch.setattr(bridge, "LEAST_SILENCE", 0)
    watched.cloud.scheduler.bridges.hear(Heartbeat(0))
    assert watched.metrics()["bridge_up",] == 0
    assert ("cell_silent", "cell-1") not in watched.metrics()


def test_load_and_a_fault_in_reading_it_are_metrics_but_no_illness(watched):
    assert not [name for name, *_ in watched.metrics() if name.startswith("load_")]

    watched.cloud.report(report("cn-7", load={"cpu": 15}), report("cn-9", load={"cpu": 1}))
    watched.cloud.scheduler.bridges.hear(Heartbeat(1, sender="well", load_fault=""))
    by_load = {("load_hosts", state): 1 for state in ("hot", "cool", "unknown")}
    assert watched.metrics().items() >= (by_load | {("load_source_failing",): 0}).items()

    for sender, fault in ("ill", "It cannot be reached."), ("well", ""):
        watched.cloud.scheduler.bridges.hear(Heartbeat(1, sender=sender, load_fault=fault))
    assert watched.metrics().items() >= {("load_source_failing",): 1, ("healthy",): 1}.items()


@pytest.mark.parametrize(
    ("alert", "series", "well", "ill"),
    [
        ("SchedulerWorkerDown", 'up{job="scheduler-worker",instance="two"}', "1x30", "0x30"),
        ("SchedulerWorkerUnhealthy", "scheduler_worker_healthy", "1x30", "0x30"),
        ("SchedulerBridgeDown", "scheduler_worker_bridge_up", "1x30", "0x30"),
        ("SchedulerCellSilent", 'scheduler_worker_cell_silent{cell="a"}', "_x31", "1x30"),
        ("SchedulerHasNoHosts", 'scheduler_worker_hosts{state="up"}', "9x30", "0x30"),
        ("SchedulerHoldShort", 'scheduler_worker_hold_slots{state="short"}', "0x30", "2x30"),
        ("SchedulerLoadSourceFailing", "scheduler_worker_load_source_failing", "0x30", "1x30"),
        ("SchedulerLoadUnknown", 'scheduler_worker_load_hosts{state="unknown"}', "0x30", "2x30"),
        ("SchedulerRoomNotCounted", "scheduler_worker_room_count_failing", "0x30", "1x30"),
        ("SchedulerHostsHot", 'scheduler_worker_load_hosts{state="hot"}', "0x30", "2x30"),
        ("SchedulerLedgerContended", "scheduler_worker_conflicts_total", "0x30", "0+999x30"),
    ],
)
def test_prometheus_fires_just_the_alert_of_the_fault(tmp_path, alert, series, well, ill):
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    firing = {"30m": [], "60m": [{"labels": f'{{alertname="{alert}"}}', "value": 1}]}
    case = {
        "input_series": [
            {"series": 'up{job="scheduler-worker",instance="one"}', "values": "1x61"},
            {"series": series, "values": f"{well} {ill}"},
        ],
        "promql_expr_test": [
            {"expr": query, "eval_time": at, "exp_samples": each} for at, each in firing.items()
        ],
    }
    path = tmp_path / "test.yml"
    path.write_text(yaml.dump({"rule_files": [str(ALERTS)], "tests": [case | {"interval": "1m"}]}))

    subprocess.run([find_program("promtool"), "test", "rules", path], check=True)
