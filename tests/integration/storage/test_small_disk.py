"""A worker whose ledger and history are on a file system of a few megabytes."""

import contextlib
import shutil
import signal
import subprocess
import sys
import threading

import pytest

from scheduler_worker.client import InvalidRequest, NoValidHost
from scheduler_worker.model.limits import MAX_INSTANCES_PER_REQUEST, MAX_REQUEST_BYTES
from tests.support.builders import report
from tests.support.disks import SmallDisk
from tests.support.history import as_an_earlier_release_made_it, noise, row, size_of_history
from tests.support.processes import Daemon
from tests.support.site import SMALL
from tests.support.waiting import wait_until

MB = 1 << 20
DISK_MB = 56
# The history leaves a quarter of so small a disk to the ledger.
RESERVE = DISK_MB * MB // 4


@pytest.fixture
def disk(tmp_path):
    with SmallDisk(tmp_path / "disk", DISK_MB) as disk:
        yield disk


@pytest.fixture
def start_on_disk(disk, transport_url, tmp_path, client, publisher):
    with contextlib.ExitStack() as stack:

        def start(**history):
            config = {"DEFAULT": {"state_path": disk.mount_point}, "history": history}
            worker = Daemon("scheduler-worker", tmp_path / "worker", transport_url, config)
            worker.command[:0] = disk.entering
            stack.enter_context(worker)
            stack.callback(lambda: print(worker.log))
            publisher.publish(report("a", vcpus=100, memory_mb=100 * 1024))
            wait_until(lambda: client.status()["hosts"])
            return worker

        yield start


@contextlib.contextmanager
def sampling(measure):
    samples, is_over = [], threading.Event()

    def sample():
        while not is_over.wait(0.002):
            samples.append(measure())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        is_over.set()
        thread.join()


def boot(client):
    """A project that has done nothing wrong boots, and its decision reaches the history."""
    (placed,) = client.select(**SMALL, project_id="shop")
    wait_until(lambda: client.why(placed.instance_uuid)["decisions"])
    return placed.instance_uuid


@pytest.mark.parametrize(
    ("options", "stated"),
    [({}, DISK_MB * MB - RESERVE), ({"max_size_mb": 32}, 32 * MB)],
    ids=["by default", "with max_size_mb"],
)
def test_the_largest_requests_keep_the_history_within_its_size_and_other_calls_go_on(
    disk, start_on_disk, client, options, stated
):
    start_on_disk(**options)
    booted = [boot(client)]
    # Nova defines this hint, so the history keeps it. The last kind has the most names.
    largest = {"hints": {"query": noise(MAX_REQUEST_BYTES - 1000)}}
    kinds = largest, largest, largest, {"count": MAX_INSTANCES_PER_REQUEST}
    flood = {"vcpus": 1, "memory_mb": 999_999, "project_id": "flood"}
    with pytest.raises(InvalidRequest, match="over the limit"):
        client.select(**flood, hints={"query": noise(MAX_REQUEST_BYTES)})

    with sampling(lambda: size_of_history(disk.from_outside)) as sizes:
        # Even compressed, they come to more than the disk.
        for turn in range(8):
            for kind in kinds:
                with pytest.raises(NoValidHost):
                    client.select(**flood, **kind, request_id=f"req-{turn}")
            booted.append(boot(client))
            wait_until(lambda turn=turn: client.why(f"req-{turn}")["decisions"])

    assert stated / 3 < max(sizes) <= stated
    assert client.why("req-0")["decisions"] == []
    assert all(client.why(uuid)["decisions"] for uuid in booted)


def test_the_history_makes_way_and_then_stops_as_something_else_fills_the_disk(
    disk, start_on_disk, client, tmp_path
):
    large = {"hint": noise(200_000)}
    rows = [row("shop", f"req-{number}", large) for number in range(150)]
    shutil.copy(as_an_earlier_release_made_it(tmp_path / "ledger.sqlite", rows), disk.from_outside)
    worker = start_on_disk()
    boot(client)

    def fill_all_but(size):
        worker.send_signal(signal.SIGSTOP)  # Or it might write between the look and the filling.
        with (disk.from_outside / "other").open("ab") as other:
            other.write(bytes(max(shutil.disk_usage(disk.from_outside).free - size, 0)))
        worker.send_signal(signal.SIGCONT)

    fill_all_but(RESERVE // 2)
    wait_until(lambda: shutil.disk_usage(disk.from_outside).free >= RESERVE)
    wait_until(lambda: size_of_history(disk.from_outside) < 8 * MB)

    def has_stopped():
        fill_all_but(RESERVE // 2)
        (placed,) = client.select(**SMALL)
        client.release(placed.instance_uuid)
        return "The history has no room" in worker.log

    wait_until(has_stopped)
    assert client.select(**SMALL)
    assert client.why("req-149")["decisions"]


FILL_THE_DISK = """
import os, sqlite3, sys, time
database = sqlite3.connect(sys.argv[1], isolation_level=None)
insert = "INSERT INTO scheduler_decisions VALUES (NULL, ?, 'refused', 1, ?)"
try:
    while True:
        database.execute(insert, (time.time(), os.urandom(80_000)))
except sqlite3.OperationalError:
    os._exit(0)
"""


def test_a_worker_starts_on_a_disk_that_an_earlier_releases_history_has_filled(
    disk, start_on_disk, client, tmp_path
):
    rows = [row("shop", f"req-{number}") for number in range(100)]
    old = as_an_earlier_release_made_it(tmp_path / "ledger.sqlite", rows)
    shutil.copy(old, disk.from_outside)
    filling = [sys.executable, "-c", FILL_THE_DISK, disk.mount_point / old.name]
    subprocess.run([*disk.entering, *filling], check=True)
    assert shutil.disk_usage(disk.from_outside).free == 0

    start_on_disk()

    boot(client)
    assert shutil.disk_usage(disk.from_outside).free >= RESERVE
    assert all(client.why(f"req-{number}")["decisions"] for number in (0, 99))
