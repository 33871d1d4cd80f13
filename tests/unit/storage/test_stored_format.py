"""What a release has stored must mean the same to every later one.

Never change a sample. A new field or kind of record gets a sample of its own.
"""

import contextlib
import sqlite3

import pytest
from msgspec.structs import replace

from scheduler_worker.model.groups import Group, Membership
from scheduler_worker.model.hardware import (
    GuestCell,
    GuestTopology,
    HardwareDemand,
    Networks,
    PciRequest,
)
from scheduler_worker.model.holds import Hold, Member, StackRule
from scheduler_worker.model.maintenance import HostProgress, MaintenanceRun, StartedMove, Turn
from scheduler_worker.model.policies import Policy
from scheduler_worker.model.records import (
    Aggregate,
    Claim,
    FleetSize,
    HostType,
    OwnedAllocation,
    Watch,
)
from scheduler_worker.model.spec import Demand, Flavor, Image, ServerGroup, Spec
from scheduler_worker.model.usage import Usage
from scheduler_worker.storage.ledger import Ledger
from tests.support.project import TOP

DATA = TOP / "tests/data"

RECORDS = [
    Claim("bare", "vm-1", "cn-1", "cn-1", created_at=1.5, expires_at=301.5),
    Claim(
        id="full",
        instance_uuid="vm-2",
        host="cn-2",
        node="cn-2.example.org",
        created_at=2.5,
        expires_at=362.5,
        usage=Usage(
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
                    PciRequest(
                        count=2, specs=((("product_id", "1520"),),), numa_policy="preferred"
                    ),
                    PciRequest(count=1),
                ),
            ),
            project_id="project",
            flavor_id="5",
            host_type="large",
        ),
        group_ids=("web",),
        labels={"rack": "r7"},
        origins=frozenset({"cn-1"}),
        in_place=True,
        resources_seen_at=3.5,
        instance_seen_at=4.5,
    ),
    Group("web", Policy.UNKNOWN, "rack"),
    Aggregate("7", "räck", "aggregate-uuid", frozenset({"cn-1"}), {"ssd": "true"}, as_of=5.5),
    HostType("spare", "cn-2", "cn-2.example.org", "large"),
]

ATTEMPTS = [
    Claim(
        *("joined", "vm-3", "cn-1", "cn-1", 6.5, 306.5),
        attempts=("first", "retry"),
        request_digest="digest",
        report_timestamp=5.5,
        allocation={"allocations": {"provider": {"resources": {"VCPU": 1}}}},
        confirmed_at=7.5,
    ),
    FleetSize(2),
]
LOANS = [
    Claim(
        *("lent", "vm-4", "cn-1", "cn-1", 8.5, 308.5),
        attempts=("only",),
        allocated_by=("only",),
        owned_allocation=OwnedAllocation(
            {"provider": {"VCPU": 1}}, generation=2, before={"source": {"VCPU": 1}}
        ),
    ),
    FleetSize(3, has_bridge=True),
]
HELD = Spec(
    flavor=Flavor(2, 2048, extra_specs={"hw:cpu_policy": "dedicated"}),
    demand=Demand({"PCPU": 2}, {"VCPU": 2}, required_traits=frozenset({"CUSTOM_A"})),
    hardware=RECORDS[1].usage.hardware,
    image=Image("image"),
    availability_zone="east",
    hints={"different_host": ("vm-1",)},
    group=ServerGroup("web", Policy.ANTI_AFFINITY, scope="rack"),
)
RULE = Group("rule:stack:ab12:0:anti-affinity:2", Policy.ANTI_AFFINITY, "rack", 2, "stack_rule")
HOLD = Hold(
    *("ab12", "shop", (Member("db", 2, HELD, ("web", RULE.id)),)),
    rules=(StackRule(("db",), RULE),),
    project_id="project",
    until=9.5,
    is_open=True,
    is_stack=True,
)
SHORT, FREE = HOLD.new_slots()
HOLDS = [
    HOLD,
    RULE,
    Group("web", Policy.ANTI_AFFINITY, "rack"),
    SHORT,
    replace(FREE, node_key=("cn-1", "cn-1"), group_ids=(), placed_at=8.5),
]
REVISION_0002 = [
    *RECORDS,
    *ATTEMPTS,
    *LOANS,
    *HOLDS,
    replace(
        SHORT,
        node_key=("cn-2", "cn-2"),
        instance_uuid="vm-5",
        usage=RECORDS[1].usage,
        fitting_turn=3,
    ),
    Membership("vm-5", "cn-2", "cn-2", ("web", RULE.id), {"rack": "r7"}, HOLD.id, SHORT.id),
    Group("own", Policy.EXCLUSIVITY, kind="placement_rule", hints={"valet_groups": "own"}),
]
MAINTENANCE = [
    Turn("a1", "a command", "patch", 1.5, 21.5, (StartedMove("vm-1", "cn-1", "cn-2", "cold"),)),
    MaintenanceRun("patch", ("cn-1", "cn-2"), 1.5, ("rack=r7",)),
    HostProgress("5:patch:cn-1", "patch", "cn-1", "failed", "It is not up.", has_run=True),
]
LOAD = [
    Claim("moving", "vm-1", "cn-2", "cn-2", 1.5, 301.5, measured_cpus=1.7),
    Turn("a2", gives_way=True, is_wanted=True),
]
WATCH = Watch(
    id="w1",
    instance_uuid="vm-1",
    node_key=("cn-2", "cn-2"),
    allocations={"p1": {"VCPU": 1}, "p2": {"VCPU": 1}},
    generation=2,
    before={"p1": {"VCPU": 1}},
    nodes={"p2": ("cn-2", "cn-2")},
    has_succeeded=True,
    has_arrived=True,
)
# Each of these samples adds to those before it.
SAMPLES = {
    "ledger-0001.sql": RECORDS,
    "ledger-0001-attempts.sql": ATTEMPTS,
    "ledger-0001-loans.sql": LOANS,
    "ledger-0001-holds.sql": HOLDS,
}
SAMPLES["ledger-0001-policies.sql"] = [Claim("ruled", "vm-9", "cn-1", "cn-1", 1.5, 9.5)]


@pytest.mark.parametrize("count", range(1, len(SAMPLES) + 1), ids=list(SAMPLES))
def test_each_stored_format_is_read_as_it_was_meant(tmp_path, count):
    meant = []
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as database:
        for name in list(SAMPLES)[:count]:
            database.executescript((DATA / name).read_text())
            meant += SAMPLES[name]

    with contextlib.closing(Ledger(f"sqlite:///{tmp_path / 'db'}")) as ledger:
        ledger.migrate()
        assert ledger.read().changes == {(type(each), each.id): each for each in meant}


@pytest.mark.parametrize(
    ("sample", "added"), [("maintenance", MAINTENANCE), ("load", LOAD), ("watch", [WATCH])]
)
def test_the_tables_of_revision_0002_are_read_as_they_were_meant(tmp_path, sample, added):
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as database:
        database.executescript((DATA / "ledger-0002.sql").read_text())
        database.executescript((DATA / f"ledger-0002-{sample}.sql").read_text())

    with contextlib.closing(Ledger(f"sqlite:///{tmp_path / 'db'}")) as ledger:
        ledger.migrate()
        meant = [*REVISION_0002, *added]
        assert ledger.read().changes == {(type(each), each.id): each for each in meant}
    assert HostProgress.id_for("patch", "cn-1") == MAINTENANCE[-1].id
