"""scheduler-manage demo"""

import os
import tempfile
import textwrap
import time
from typing import Any, Unpack

from oslo_config import cfg

from scheduler_worker import conf as config
from scheduler_worker.client import (
    Client,
    Group,
    NoValidHost,
    Publisher,
    Request,
    SchedulerUnavailable,
)
from scheduler_worker.cmd.manage.base import Arguments, Command
from scheduler_worker.cmd.manage.narration import columns, narrate
from scheduler_worker.conf.filter_scheduler import DEFAULT_FILTERS
from scheduler_worker.rpc.transport import check_config
from scheduler_worker.service.daemon import Worker

_OPTIONS = (
    (None, "transport_url", "kombu+memory://"),
    ("ledger", "connection", "sqlite://"),
    ("host_cache", "warmup_time", 0),
    ("filter_scheduler", "enabled_filters", [*DEFAULT_FILTERS, "NUMATopologyFilter"]),
)
_PATIENCE_SECONDS = 30
_GB = 1024
_GPU = {"resources:VGPU": "1"}

_WORKLOADS: dict[str, Request] = {
    "3 web servers, each in another rack": {
        "vcpus": 4,
        "memory_mb": 8 * _GB,
        "count": 3,
        "group": Group("web", "anti-affinity", scope="rack"),
    },
    "an app and its cache, on one host": {
        "vcpus": 8,
        "memory_mb": 24 * _GB,
        "count": 2,
        "group": Group("app", "affinity"),
    },
    "a database, within one NUMA cell": {
        "vcpus": 16,
        "memory_mb": 48 * _GB,
        "extra_specs": {"hw:numa_nodes": "1"},
    },
    "a batch job, in zone west": {"vcpus": 8, "memory_mb": 16 * _GB, "availability_zone": "west"},
    "a renderer, with a GPU": {"vcpus": 8, "memory_mb": 32 * _GB, "extra_specs": _GPU},
}
_TOO_LARGE: Request = {"vcpus": 16, "memory_mb": 96 * _GB, "extra_specs": _GPU}


class Demo(Command):
    """Run a real worker inside this process, and place a few workloads. Needs no broker."""

    def take_action(self, parsed_args: Arguments) -> None:
        conf = _demo_conf()
        with (
            Worker(conf),
            Publisher(conf) as publisher,
            Client(conf, timeout=_PATIENCE_SECONDS) as client,
        ):
            self._publish(publisher, client)
            self._place(client)
            self._refuse(client)

    def _publish(self, publisher: Publisher, client: Client) -> None:
        fleet = [_sample_host(number) for number in range(1, 13)]
        publisher.publish(fleet)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while client.status()["hosts_up"] < len(fleet):
            if time.monotonic() > deadline:
                raise SchedulerUnavailable("The worker did not hear of the sample fleet.")
        self._racks = {host["host"]: host["labels"]["rack"] for host in fleet}
        self.say(
            "A worker is running on an in-process message bus. By fanout it has heard of",
            f"{len(fleet)} hosts in {len(set(self._racks.values()))} racks, each with 128 GB of RAM"
            " and some of it in use.",
        )

    def _place(self, client: Client) -> None:
        rows = [(name, self._select(client, **request)) for name, request in _WORKLOADS.items()]
        self.say("", "Placed by select_destinations:", *columns(rows, "<<"))
        room = client.capacity(vcpus=4, memory_mb=8 * _GB)
        zones = ", ".join(f"{count} in {zone}" for zone, count in room["zones"].items())
        self.say("", f"There is room for {room['instances']} more of 4 vCPUs and 8 GB: {zones}.")

    def _refuse(self, client: Client) -> None:
        self.say("", "A trainer with a GPU and 96 GB cannot be placed. The tenant is told:")
        try:
            self._select(client, **_TOO_LARGE)
        except NoValidHost as refusal:
            self.say(*(f"  {line}" for line in textwrap.wrap(str(refusal), 76)))
        explanation = narrate(client.explain(**_TOO_LARGE))
        self.say("", "The operator runs `scheduler-manage explain`, and reads:")
        self.say(*(f"  {line}".rstrip() for line in explanation))

    def _select(self, client: Client, **request: Unpack[Request]) -> str:
        hosts = [selection.host for selection in client.select(**request)]
        return ", ".join(f"{host} ({self._racks[host]})" for host in hosts)


def _demo_conf() -> cfg.ConfigOpts:
    """Heeds none of this machine's config files, which may name a real cloud."""
    with tempfile.TemporaryDirectory() as empty:
        conf = config.load(["--config-file", os.devnull, "--config-dir", empty], check_config)
    for section, name, value in _OPTIONS:
        conf.set_override(name, value, section)
    return conf


def _sample_host(number: int) -> dict[str, Any]:
    """Three hosts to a rack and two racks to a zone. The last of each zone has GPUs."""
    used_gb = 8 * (number * 5 % 9)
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
        "instances": [],
    }
