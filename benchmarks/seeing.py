"""What counting the room costs a worker's callers, and what the report takes."""

import json
import random
import tempfile
from pathlib import Path

import psutil
import requests

from benchmarks import workload
from benchmarks.bus import rig
from benchmarks.measure import Result, Times, ratio, timed
from tests.support import made_up_cloud
from tests.support.manage import manage
from tests.support.processes import write_config
from tests.support.servers import LOOPBACK, free_port
from tests.support.waiting import wait_until


def counting_room(broker):
    """One caller's calls to 10,000 busy hosts, during a whole count and after it."""
    rng, address = random.Random(5), f"{LOOPBACK}:{free_port()}"
    with tempfile.TemporaryDirectory() as folder:
        flavors = Path(folder, "flavors.json")
        flavors.write_text(json.dumps(made_up_cloud.flavor_list()))
        with rig(
            broker, 10_000, {"prometheus": {"listen": address}}, report=workload.working
        ) as cloud:

            def call():
                return cloud.caller.time_select(workload.call(rng))

            quiet = Times(call() for _ in range(1_500))[500:]
            cloud.worker.reload(cloud.config | {"capacity": {"flavors_file": flavors}})
            (counter,) = wait_until(cloud.process.children)
            counting, memory = Times(), 0
            while psutil.pid_exists(counter.pid):
                counting.append(call())
                memory = max(memory, _resident(counter))
            quiet = Times([*quiet, *(call() for _ in range(1_000))])
            wait_until(lambda: "room_instances{" in requests.get(f"http://{address}/metrics").text)
            own_memory = _resident(cloud.process)
    yield ratio("A call during a count, against one without", counting.median, quiet.median, 1.5)
    yield ratio("The same, at the 99th percentile", counting.p99, quiet.p99, 2)
    detail = f"{memory >> 20} MB against {own_memory >> 20} MB, for {sum(counting):.0f} s"
    yield Result("Memory of the count, against the worker's", memory / own_memory, 1.5, "x", detail)


def page(broker):
    """The report from a fleet file, as the cloud grows tenfold."""
    with tempfile.TemporaryDirectory() as name:
        folder, seconds = Path(name), {}
        config, html = write_config(folder / "conf"), folder / "report.html"
        for size in 1_000, 10_000:
            (folder / "fleet").write_text(json.dumps(made_up_cloud.made_up_cloud(size)))
            words = "--config-file", config, "report", "--fleet", folder / "fleet", "--html", html
            seconds[size] = timed(manage, *words)
        megabytes = html.stat().st_size / 1e6
    yield ratio("report, on 10,000 hosts against 1,000", seconds[10_000], seconds[1_000], 14)
    yield Result("The page of 10,000 hosts", megabytes, 5, " MB", "with 148,000 instances")


def _resident(process):
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0
