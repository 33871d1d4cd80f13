"""A ledger that the first release wrote must mean the same to every later one.

Never change the sample. A new field or kind of record gets a sample of its own.
"""

import contextlib
import sqlite3
from pathlib import Path

from scheduler_worker.ledger import Ledger
from scheduler_worker.model.hardware import (
    GuestCell,
    GuestTopology,
    HardwareDemand,
    Networks,
    PciRequest,
)
from scheduler_worker.model.records import Aggregate, Claim, HostType

SAMPLE = Path(__file__).parents[1] / "data" / "ledger-0001.sql"

RECORDS = [
    Claim("bare", "vm-1", "cn-1", "cn-1", created_at=1.5, expires_at=301.5),
    Claim(
        id="full",
        instance_uuid="vm-2",
        host="cn-2",
        node="cn-2.example.org",
        created_at=2.5,
        expires_at=362.5,
        resources={"PCPU": 3, "MEMORY_MB": 2048},
        vcpus=4,
        memory_mb=2048,
        disk_gb=20,
        hardware=HardwareDemand(
            topology=GuestTopology(
                cells=(
                    GuestCell(
                        memory=1024,
                        shared_cpus=1,
                        dedicated_cpus=2,
                        emulator_cpus=1,
                        page_size=2048,
                        cpu_policy="mixed",
                        thread_policy="require",
                    ),
                    GuestCell(memory=1024, page_size="large"),
                ),
                networks=Networks(physnets=frozenset({"physnet1"}), tunneled=True),
                needs_threads=True,
            ),
            pci=(
                PciRequest(count=2, specs=((("product_id", "1520"),),), numa_policy="preferred"),
                PciRequest(count=1),
            ),
        ),
        project_id="project",
        flavor_id="5",
        groups={"web": "rack"},
        labels={"rack": "r7"},
        host_type="large",
        origins=frozenset({"cn-1"}),
        in_place=True,
        resources_seen_at=3.5,
        instance_seen_at=4.5,
    ),
    Aggregate("7", "räck", "aggregate-uuid", frozenset({"cn-1"}), {"ssd": "true"}, as_of=5.5),
    HostType("spare", "cn-2", "cn-2.example.org", "large"),
]


def test_the_first_stored_format_is_read_as_it_was_meant(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as database:
        database.executescript(SAMPLE.read_text())

    with contextlib.closing(Ledger(f"sqlite:///{tmp_path / 'db'}")) as ledger:
        ledger.migrate()
        with ledger.turn() as turn:
            assert turn.news.changes == {(type(each), each.id): each for each in RECORDS}
