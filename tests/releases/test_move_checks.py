"""Plans know every check that each release makes before a move, and give the same answers."""

import itertools
import json
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from scheduler_worker.cmd.manage.snapshots import mover_for
from scheduler_worker.model.hardware import FitRules
from scheduler_worker.planning.moves import obstacles
from scheduler_worker.planning.moves.pages import keeps_page_size
from scheduler_worker.state.snapshot import Snapshot
from tests.releases.environments import python_of
from tests.releases.nova_refusals import REVIEWED, refusals
from tests.support.builders import Cloud, instance, running
from tests.support.hardware import cell, guest, host_hardware

TPM = {"hw:tpm_version": "2.0"}
CARD = {"count": 1, "alias_name": "card", "spec": [{"product_id": "1520"}]}
# How Nova sees a server with each feature. The bridge reports those with `features` by name.
SERVERS = {
    "vtpm": {"extra_specs": TPM},
    "vtpm_host": {"extra_specs": TPM | {"hw:tpm_secret_security": "host"}},
    "vtpm_deployment": {"extra_specs": TPM | {"hw:tpm_secret_security": "deployment"}},
    "encrypted_memory": {"extra_specs": {"hw:mem_encryption": "true"}},
    "persistent_memory": {
        "extra_specs": {"hw:pmem": "4GB"},
        "resources": ["CUSTOM_PMEM_NAMESPACE_4GB"],
    },
    "pci_device": {"pci_requests": [CARD]},
    "migratable_pci_device": {"pci_requests": [CARD | {"spec": [{"live_migratable": "true"}]}]},
    "an SR-IOV port": {
        "pci_requests": [CARD | {"alias_name": None, "spec": [{"physical_network": "net"}]}]
    },
    "accelerator": {"extra_specs": {"accel:device_profile": "fpga"}},
    "accelerator_port": {"port": "accelerator-direct", "features": ["accelerator_port"]},
    "vdpa_port": {"port": "vdpa", "features": ["vdpa_port"]},
    "share": {"shares": ["share"], "features": ["share"]},
    "dead_guest": {"power_state": 0, "features": ["dead_guest"]},
    "a task": {"task": "rebooting"},
}
STATES = [
    "active",
    "paused",
    "stopped",
    "suspended",
    "rescued",
    "resized",
    "shelved",
    "soft-delete",
    "error",
]
MOVES = [
    *(
        (name, kind, server | {"state": "stopped" if kind == "cold" else "active"})
        for name, server in SERVERS.items()
        for kind in obstacles.STATES
    ),
    *(
        (state, kind, {"state": state})
        for state in STATES
        for kind in ("cold" if state == "stopped" else "live", "evacuate")
    ),
]
# MiB that are free in pages of 4 KiB, 2 MiB and 1 GiB.
SIZES_KB = 4, 2048, 2**20
FREE_PAGES = [
    dict(zip(SIZES_KB, mib, strict=True)) for mib in itertools.product((0, 2048), repeat=3)
]
PAGES = list(itertools.product(("large", "any"), FREE_PAGES))


def host_cell(pages):
    return cell(shared=1, memory=65536, pages=pages)


@pytest.fixture(scope="module")
def nova(release):
    questions = {
        "moves": [(kind, server) for _, kind, server in MOVES],
        "pages": [
            (wanted, [each | {"used": 0} for each in host_cell(pages)["mempages"]])
            for wanted, pages in PAGES
        ],
    }
    command = [python_of(release), "-m", "tests.releases.ask_nova_to_move"]
    root = Path(__file__).parents[2]
    return json.loads(
        subprocess.check_output(command, cwd=root, input=json.dumps(questions).encode())
    )


def why_stuck(kind, server, service_version, hypervisor_version=None):
    entry = {name: server[name] for name in ("state", "task", "features") if name in server}
    request = {"extra_specs": server.get("extra_specs", {})}
    request["spec"] = {"pci_requests": server.get("pci_requests", [])}
    versions = {"nova_service_version": service_version, "hypervisor_version": hypervisor_version}
    cloud = Cloud(running("a", instance("vm", entry=entry, **request), **versions))
    mover = mover_for(cloud.conf, Snapshot.of(cloud.cache, 0))
    (planned,) = mover.guests.on(mover.fleet.nodes)
    if kind == "evacuate":
        planned = mover.guests.to_evacuate(planned)
    assert planned.is_known and planned.move_kind == kind
    return planned.why_stuck


def test_no_check_before_a_move_is_unknown_to_plans(nova):
    found = refusals(Path(nova["source"]))
    new = {name: each - Counter(REVIEWED.get(name, "").split()) for name, each in found.items()}
    assert {name: each for name, each in new.items() if each} == {}
    assert len(found) > len(REVIEWED) * 3 / 4, "the search no longer finds Nova's checks"


def test_a_server_is_stuck_if_nova_refuses_it_or_would_harm_it(nova):
    expected, ours = {}, {}
    answers = zip(MOVES, nova["refusals"], nova["as_the_caller"], strict=True)
    for (name, kind, server), refusal, reads_secret_as_the_caller in answers:
        if name == "share" and not nova["has_shares"]:
            continue
        is_harmed = kind == "cold" and (
            name == "persistent_memory" or (name.startswith("vtpm") and reads_secret_as_the_caller)
        )
        expected[name, kind] = bool(refusal or is_harmed)
        ours[name, kind] = bool(why_stuck(kind, server, nova["service_version"]))
    assert ours == expected


def test_a_mediated_device_moves_live_only_where_the_driver_has_learnt_to(nova):
    driver = Path(nova["source"], "virt/libvirt/driver.py").read_text()
    least = re.search(r"^MIN_MDEV_LIVEMIG_QEMU_VERSION = \((\d+), (\d+), (\d+)\)", driver, re.M)
    qemu = int("{:0>3}{:0>3}{:0>3}".format(*least.groups())) if least else 99_000_000
    server = {"state": "active", "extra_specs": {"resources:VGPU": "1"}}
    assert bool(why_stuck("live", server, nova["service_version"], qemu)) == (least is None)
    assert why_stuck("live", server, nova["service_version"], qemu - 1)


def test_a_target_passes_only_if_novas_claim_would_pick_the_same_page_size(nova):
    assert set(nova["page_sizes"]) == {None, *SIZES_KB}
    for (wanted, pages), picked in zip(PAGES, nova["page_sizes"], strict=True):
        host, demand = host_hardware(host_cell(pages)), guest(1, mem_page_size=wanted)
        kept = [size for size in SIZES_KB if keeps_page_size(host, demand, FitRules(1, 1), size)]
        assert picked is None or kept == [picked], (wanted, pages)
