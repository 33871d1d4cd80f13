"""The command `scheduler-manage demo`."""

import argparse
import os
import tempfile
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from oslo_config import cfg

from scheduler_worker import conf as config
from scheduler_worker.bus.rpc.transport import check_config
from scheduler_worker.client import (
    Client,
    Group,
    NoValidHost,
    Publisher,
    Request,
    SchedulerUnavailable,
)
from scheduler_worker.cmd.manage.base import Arguments, Command
from scheduler_worker.cmd.manage.inputs.fleets import read_export
from scheduler_worker.cmd.manage.narration import narrate
from scheduler_worker.cmd.manage.plan_text import describe_plan
from scheduler_worker.cmd.manage.report import page
from scheduler_worker.cmd.manage.report.live import ask_worker
from scheduler_worker.cmd.manage.report.survey import Survey
from scheduler_worker.cmd.manage.snapshots import mover_for
from scheduler_worker.cmd.manage.tables import columns
from scheduler_worker.cmd.manage.workers import Workers
from scheduler_worker.cmd.worker.daemon import Worker
from scheduler_worker.conf.filter_scheduler import DEFAULT_FILTERS
from scheduler_worker.conf.history import own_topic
from scheduler_worker.planning.moves.goals import drain
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.state.snapshot import Snapshot

_OPTIONS = (
    (None, "transport_url", "kombu+memory://"),
    ("ledger", "connection", "sqlite://"),
    ("host_cache", "warmup_time", 0),
    ("filter_scheduler", "enabled_filters", [*DEFAULT_FILTERS, "NUMATopologyFilter"]),
)
_TIMEOUT_SECONDS = 30
_RACK = "rack-1"
_GB = 1024
_GPU = {"resources:VGPU": "1"}

_WORKLOADS: dict[tuple[str, str], Request] = {
    ("web", "3 web servers, each in another rack"): {
        "vcpus": 4,
        "memory_mb": 8 * _GB,
        "count": 3,
        "group": Group("web", "anti-affinity", scope="rack"),
    },
    ("app", "an app and its cache, on one host"): {
        "vcpus": 8,
        "memory_mb": 24 * _GB,
        "count": 2,
        "group": Group("app", "affinity"),
    },
    ("db", "a database, within one NUMA cell"): {
        "vcpus": 16,
        "memory_mb": 48 * _GB,
        "extra_specs": {"hw:numa_nodes": "1"},
    },
    ("batch", "a batch job, in zone west"): {
        "vcpus": 8,
        "memory_mb": 16 * _GB,
        "availability_zone": "west",
    },
    ("render", "a renderer, with a GPU"): {"vcpus": 8, "memory_mb": 32 * _GB, "extra_specs": _GPU},
}
_TOO_LARGE: Request = {"vcpus": 16, "memory_mb": 96 * _GB, "extra_specs": _GPU}


class Demo(Command):
    """Run a real worker inside this process, place workloads, drain a rack, and write a report."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # These are the sample hosts' reports, to which the demo adds each instance that it places.
        self._hosts = {host["host"]: host for host in map(_sample_host, range(1, 13))}
        self._racks = {name: host["labels"]["rack"] for name, host in self._hosts.items()}

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--html",
            metavar="FILE",
            type=page.path_for,
            help="Where to write its report. By default, in a new temporary directory.",
        )

    def take_action(self, parsed_args: Arguments) -> None:
        conf, began_at = _demo_conf(), time.time()
        with (
            Worker(conf),
            Publisher(conf) as publisher,
            Client(conf, timeout=_TIMEOUT_SECONDS) as client,
        ):
            self._publish(publisher, client)
            self._place(client)
            self._refuse(client)
            with Workers(conf, _TIMEOUT_SECONDS, own_topic(conf)) as workers:
                snapshot = self._settled_snapshot(publisher, workers)
                live = ask_worker(workers, began_at)
        self._drain(mover_for(conf, snapshot))
        path = parsed_args.html or Path(tempfile.mkdtemp(prefix="scheduler-demo-"), "report.html")
        page.write(path, Survey(conf, snapshot, None, live), page.Origin())
        self.say("", "`scheduler-manage report` shows the whole cloud on one page. Open this one:")
        self.say(f"  {path.absolute().as_uri()}")

    def _publish(self, publisher: Publisher, client: Client) -> None:
        fleet = list(self._hosts.values())
        publisher.publish(fleet)
        _wait_until(lambda: client.status()["hosts_up"] == len(fleet))
        self.say(
            "A worker is running on an in-process message bus. By fanout it has heard of",
            f"{len(fleet)} hosts in {len(set(self._racks.values()))} racks, each with 128 GB of RAM"
            " and some of it in use.",
        )

    def _place(self, client: Client) -> None:
        rows = [
            (what, self._select(client, name, request))
            for (name, what), request in _WORKLOADS.items()
        ]
        self.say("", "Placed by select_destinations:", *columns(rows, "<<"))
        room = client.capacity(vcpus=4, memory_mb=8 * _GB)
        zones = ", ".join(f"{count} in {zone}" for zone, count in room["zones"].items())
        self.say("", f"There is room for {room['instances']} more of 4 vCPUs and 8 GB: {zones}.")

    def _refuse(self, client: Client) -> None:
        self.say("", "A trainer with a GPU and 96 GB cannot be placed. The tenant is told:")
        try:
            self._select(client, "trainer", _TOO_LARGE)
        except NoValidHost as refusal:
            self.say(*(f"  {line}" for line in textwrap.wrap(str(refusal), 76)))
        explanation = narrate(client.explain(**_TOO_LARGE))
        self.say("", "The operator runs `scheduler-manage explain`, and reads:")
        self.say(*(f"  {line}".rstrip() for line in explanation))

    def _settled_snapshot(self, publisher: Publisher, workers: Workers) -> Snapshot:
        """Has the hosts report their new instances, and returns the worker's cache after that."""
        publisher.publish(list(self._hosts.values()))
        _wait_until(lambda: not workers.status()["claims"])
        return read_export(workers.export_parts())

    def _drain(self, mover: Mover) -> None:
        plan = drain(mover, [node for node in mover.fleet.nodes if self._racks[node.host] == _RACK])
        self.say("", f"Patch night. `scheduler-manage plan drain --where rack={_RACK}` gives:")
        self.say(*describe_plan(plan))

    def _select(self, client: Client, name: str, request: Request) -> str:
        uuids = [f"{name}-{number + 1}" for number in range(request.get("count") or 1)]
        hosts = [each.host for each in client.select(**request | {"instance_uuids": uuids})]
        for uuid, host in zip(uuids, hosts, strict=True):
            _add_to_report(self._hosts[host], uuid, request)
        return ", ".join(f"{host} ({self._racks[host]})" for host in hosts)


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise SchedulerUnavailable("The worker did not hear of the sample fleet.")


def _add_to_report(host: dict[str, Any], uuid: str, request: Request) -> None:
    """Adds an instance to the host's next report. The worker remembers its group by itself."""
    keywords = {name: value for name, value in request.items() if name not in ("count", "group")}
    host["instances"].append({"uuid": uuid, "request": keywords})
    host["vcpus_used"] += request["vcpus"]
    host["memory_mb_used"] += request["memory_mb"]
    if request.get("extra_specs") == _GPU:
        host["inventories"]["VGPU"]["used"] = 1
    elif request.get("extra_specs"):
        host["numa_cells"][0]["memory_usage"] += request["memory_mb"]


def _demo_conf() -> cfg.ConfigOpts:
    """Builds a config that ignores this machine's files, because they may name a real cloud."""
    with tempfile.TemporaryDirectory() as empty:
        conf = config.load(["--config-file", os.devnull, "--config-dir", empty], check_config)
    for section, name, value in _OPTIONS:
        conf.set_override(name, value, section)
    return conf


def _sample_host(number: int) -> dict[str, Any]:
    """Makes a report. A rack has three hosts, and a zone two racks. A zone's last host has GPUs."""
    used_gb = 8 * (number * 5 % 9)
    old = {"vcpus": used_gb // 2, "memory_mb": used_gb * _GB}
    cells = [
        {
            "id": cell,
            "cpuset": list(range(16 * cell, 16 * cell + 16)),
            "memory": 64 * _GB,
            "memory_usage": used_gb * _GB // 2,
        }
        for cell in (0, 1)
    ]
    return {
        "host": f"cn-{number}",
        "vcpus": 32,
        "vcpus_used": used_gb // 2,
        "memory_mb": 128 * _GB,
        "memory_mb_used": used_gb * _GB,
        "local_gb": 2000,
        "numa_cells": cells,
        "inventories": {} if number % 6 else {"VGPU": {"total": 2}},
        "labels": {
            "rack": f"rack-{(number + 2) // 3}",
            "availability_zone": "east" if number <= 6 else "west",
        },
        "instances": [{"uuid": f"old-{number}", "request": old}] if used_gb else [],
    }
