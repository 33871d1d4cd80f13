"""What survives a power cut or a lost disk: SQLite's syncs, and the manual's backup."""

import contextlib
import re
import sqlite3
import subprocess
import textwrap
import threading
import time

import psutil
import pytest

from scheduler_worker.storage.history.archive import Archive, Row
from tests.support.builders import Cloud, report
from tests.support.holds import Desk, member
from tests.support.manage import manage
from tests.support.processes import Daemon
from tests.support.project import TOP
from tests.support.servers import find_program
from tests.support.site import SMALL
from tests.support.waiting import wait_until

MANUAL = TOP / "docs/back-up.rst"


def test_every_change_is_synced_before_the_answer(transport_url, tmp_path, client, publisher):
    trace = tmp_path / "trace"
    worker = Daemon("scheduler-worker", tmp_path / "worker", transport_url)
    worker.command[:0] = [
        *(find_program("strace"), "--follow-forks", "--seccomp-bpf", "--decode-fds"),
        *("--trace=pwrite64,fsync,fdatasync", f"--output={trace}"),
    ]

    def calls_during(action):
        """What the worker did to the ledger's write-ahead log, each repeat counted once."""
        start = trace.stat().st_size
        action()
        names = re.findall(r"(write|sync)\w*\(\d+<.*/ledger.sqlite-wal>", trace.read_text()[start:])
        return re.sub(r"(\w+ )\1+", r"\1", "".join(f"{name} " for name in names))

    def command(line):
        def run():
            status, _, err = manage("--config-file", worker.config_path, *line.split())
            assert status == 0, err

        return calls_during(run)

    with worker:
        publisher.publish(report("a"))
        wait_until(lambda: client.status()["hosts"])
        boot = calls_during(lambda: client.select(**SMALL, instance_uuids=["web"]))
        assert "write sync" in boot
        for line in (
            "hold create sale --vcpus 1 --ram 1024",
            "hold delete sale",
            "aggregate set fast --host a",
            "aggregate delete fast",
            "claim release web",
        ):
            assert "write sync" in command(line), line


def test_neither_an_idle_worker_nor_the_history_waits_for_the_disk(tmp_path):
    url = f"sqlite:///{tmp_path}/ledger.sqlite"
    cloud = Cloud(report("a"), ledger_url=url)
    cloud.scheduler.sync()
    log = tmp_path / "ledger.sqlite-wal"
    before = log.read_bytes()
    cloud.scheduler.sync()
    assert log.read_bytes() == before

    normal = 1
    with contextlib.closing(Archive(url, timeout=60)) as archive, archive.writing() as connection:
        assert connection.exec_driver_sql("PRAGMA synchronous").scalar_one() == normal


def backup_script(state, backup):
    """The commands under "Back up" in the manual, for other directories."""
    block = re.search(r"^Back up\n.*?console\n\n(.*?)\n\n", MANUAL.read_text(), re.S | re.M)[1]
    script = re.sub(r"^# ", "", textwrap.dedent(block), flags=re.M)
    return script.replace("/var/lib/scheduler-nova", str(state)).replace("/srv/backup", str(backup))


def test_the_manuals_backup_ends_under_steady_writes(tmp_path):
    find_program("sqlite3")
    state, backup = tmp_path / "state", tmp_path / "backup"
    backup.mkdir()
    url = f"sqlite:///{state}/ledger.sqlite"
    cloud = Cloud(report("a"), ledger_url=url)
    Desk(cloud.scheduler, cloud.reader).create("sale", member())
    size, is_over = 20_000_000, threading.Event()

    def keep_writing():
        while not is_over.wait(0.001):
            archive.add([Row(time.time(), "placed", 0, b"later", [0])])

    def has_ended(shell):
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(shell.pid).children():
                if (read := child.io_counters().read_chars) > 5 * size:
                    child.kill()
                    pytest.fail(f"It has read {read} bytes of a file of {size}, and goes on.")
        return shell.poll() is not None

    with contextlib.closing(Archive(url, timeout=60)) as archive:
        archive.add([Row(1, "placed", 0, bytes(1000), [0])] * (size // 1000))
        writer = threading.Thread(target=keep_writing)
        writer.start()
        try:
            for _ in range(2):  # An earlier backup must not be in the way of the next.
                with subprocess.Popen(["sh", "-ec", backup_script(state, backup)]) as shell:
                    wait_until(lambda: has_ended(shell))
                assert shell.returncode == 0
        finally:
            is_over.set()
            writer.join()

    one, _ = backup.iterdir()
    restored = Cloud(report("a"), ledger_url=f"sqlite:///{one}/ledger.sqlite")
    assert Desk(restored.scheduler, restored.reader).names() == ["sale"]
    with contextlib.closing(sqlite3.connect(one / "ledger-history.sqlite")) as copy:
        counting = "SELECT count(*) FROM scheduler_decisions WHERE time = 1"
        assert copy.execute(counting).fetchone() == (size // 1000,)
