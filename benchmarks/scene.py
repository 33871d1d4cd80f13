"""What a case of `every_command` acts on: a worker with the untuned fleet, and files to give it."""

import contextlib
import csv
import json
import random
import tempfile
import uuid
from pathlib import Path

from benchmarks import untuned_fleet, workload
from benchmarks.bus import rig
from scheduler_worker.client import Client, Publisher
from scheduler_worker.cmd.manage.workers import Workers
from scheduler_worker.conf import load

SMALL = {"vcpus": 2, "memory_mb": 4096, "root_gb": 20}
TOO_LARGE = {"vcpus": 8, "memory_mb": 400 * 1024, "root_gb": 20}
STACK = {
    "members": [
        {"name": "db", "count": 3, "vcpus": 4, "memory_mb": 16384, "root_gb": 80},
        {"name": "web", "count": 6, **SMALL},
    ],
    "rules": [
        {"members": ["db"], "policy": "anti-affinity", "scope": "rack"},
        {"members": ["web"], "policy": "anti-affinity"},
    ],
}
# These are made once, and the cases only look at them.
PLAIN_HOLD, STACK_HOLD, RUN = "plain-0", "stack-0", "firmware"
PLACED, REFUSED = (str(uuid.UUID(int=number, version=4)) for number in (1, 2))
_PATIENCE = 600


class Scene(contextlib.ExitStack):
    """One process's connections to the worker, and what a case has prepared for its next run."""

    def __init__(self, url, config, folder, hosts):
        super().__init__()
        self.address = url, config, folder, hosts
        self.url, self.config, self.folder, self.hosts = self.address
        self.client = self.enter_context(Client(url, timeout=_PATIENCE))
        self.publisher = self.enter_context(Publisher(url))
        self.instances, self.entries = [], []

    def store_run(self, name):
        """Stores a maintenance run of every host, as `maintenance run` does when it starts."""
        hosts = [workload.host_name(index) for index in range(self.hosts)]
        with Workers(load([f"--config-file={self.config}"]), _PATIENCE, "scheduler") as workers:
            workers.take_turn("benchmark", "the benchmark", name)
            workers.create_maintenance("benchmark", name, hosts, [])
            workers.end_turn("benchmark")


@contextlib.contextmanager
def staged(broker, hosts):
    """Yields the rig and the scene. Holds, claims and the history grow with the fleet."""
    config = {"load": {"stale_after": 3600}}
    with (
        rig(broker, hosts, config, report=untuned_fleet.report) as cloud,
        tempfile.TemporaryDirectory() as folder,
        Scene(cloud.url, cloud.worker.config_path, Path(folder), hosts) as scene,
    ):
        _make_holds(scene)
        _make_history(scene)
        scene.store_run(RUN)
        _write_files(scene)
        yield cloud, scene


def _make_holds(scene):
    for number in range(max(scene.hosts // 100, 1)):
        scene.client.create_hold(f"plain-{number}", count=10, **SMALL)
    for number in range(max(scene.hosts // 500, 1)):
        scene.client.create_hold(f"stack-{number}", stack=STACK)
        scene.client.create_hold(f"pinned-{number}", count=2, **untuned_fleet.PINNED[1].request())


def _make_history(scene):
    """Makes a decision for each host. One in fifty is a refusal, and a tenth stay claimed."""
    rng, client = random.Random(1), scene.client
    client.select_many(
        [SMALL | {"instance_uuids": [PLACED]}, TOO_LARGE | {"instance_uuids": [REFUSED]}]
    )
    for _ in range(scene.hosts // 50):
        requests = [rng.choice(untuned_fleet.SHARED[:4])[0].request() for _ in range(49)]
        *placed, _ = client.select_many([*requests, TOO_LARGE])
        client.release([each["selections"][0].instance_uuid for each in placed[5:]])


def _write_files(scene):
    rng, folder = random.Random(2), scene.folder
    with (folder / "fleet.json").open("w") as fleet:
        for index in range(scene.hosts):
            print(json.dumps(untuned_fleet.report(index)), file=fleet)
    flavors = [
        {"Name": name, "VCPUs": vcpus, "RAM": gib * 1024, "Disk": disk, "Properties": specs}
        for name, vcpus, gib, disk, specs in untuned_fleet.FLAVORS
    ]
    (folder / "flavors.json").write_text(json.dumps(flavors))
    (folder / "stack.json").write_text(json.dumps(STACK))
    with (folder / "requests.csv").open("w") as requests:
        rows = [rng.choice(workload.FLAVORS) for _ in range(scene.hosts // 2)]
        csv.writer(requests).writerows([("vcpus", "memory_mb", "root_gb"), *rows])
