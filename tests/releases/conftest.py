"""Whole Nova clouds, each from its release's own environment. The tests' one has no Nova."""

import contextlib
import importlib.util
import os
import secrets
from pathlib import Path

import pytest

from scheduler_worker import conf
from scheduler_worker.client import Client
from tests.nova.cloud.cloud import Cloud
from tests.releases.admin import HOSTS, Admin
from tests.releases.environments import LATEST, OLDEST, PYTHONS, python_of
from tests.support.databases import MariaDB
from tests.support.fork import fork_nova
from tests.support.memcached import Memcached
from tests.support.rabbitmq import KOLLA, RabbitMQ

FILTERS = (
    "Compute ComputeCapabilities ImageProperties ServerGroupAntiAffinity ServerGroupAffinity "
    "SameHost NUMATopology PciPassthrough"
)
ENABLED = [f"{name}Filter" for name in FILTERS.split()]
# Named by a path that only the worker can import.
OUR_KIND = "scheduler_worker.engine.filters.compute.AllHostsFilter"
CONFIG = {
    "DEFAULT": {"allow_resize_to_same_host": True, "report_interval": 3},
    "scheduler": {"discover_hosts_in_cells_interval": 1},
    "filter_scheduler": {"enabled_filters": ENABLED},
    "nova_bridge": {"poll_interval": 0.3},
}
# These run on MariaDB, with heartbeats in memcached. The others have SQLite for both.
ON_SERVERS = ("yoga", "2024.1", "2026.1")
# These have kolla-ansible's broker options, two workers, and credentials in another section.
AS_DEPLOYED = ("2025.1", "34")


def pytest_generate_tests(metafunc):
    """A module runs on the releases that $RELEASES names, or on `all`, if they are among its own.

    It gives one of its own as `RELEASE`, or several as `ONLY_RELEASES`.
    """
    chosen = os.environ.get("RELEASES", f"{OLDEST} {LATEST}").split()
    releases = list(PYTHONS) if chosen == ["all"] else chosen
    if own := getattr(metafunc.module, "RELEASE", None):
        releases = [own] if own in releases else []
    releases = [x for x in releases if x in getattr(metafunc.module, "ONLY_RELEASES", releases)]
    metafunc.parametrize("release", releases, scope="module")


def _machine(stack):
    """A name for Nova's queue manager, which keeps a file under it."""
    name = f"test-{secrets.token_hex(4)}"
    stack.callback(lambda: [path.unlink() for path in Path("/dev/shm").glob(f"{name}_*")])
    return name


@pytest.fixture(scope="session")
def admin_of(shared_server, tmp_path_factory):
    """One cloud runs at a time, and stays until a test wants another release."""
    assert importlib.util.find_spec("nova") is None, "the worker and the bridge must not find Nova"

    def start(release):
        python, config, database = python_of(release), CONFIG, None
        if release in ON_SERVERS:
            database = shared_server(MariaDB)
            config = CONFIG | {
                "DEFAULT": CONFIG["DEFAULT"] | {"servicegroup_driver": "mc"},
                "cache": stack.enter_context(Memcached()).cache_options(),
            }
        if release in AS_DEPLOYED:
            config = config | {"oslo_messaging_rabbit": KOLLA | {"hostname": _machine(stack)}}
        url = stack.enter_context(shared_server(RabbitMQ).virtual_host())
        folder = tmp_path_factory.mktemp(f"cloud-{release}-")
        cloud = stack.enter_context(Cloud(folder, url, config, database, python))
        cloud.start_control_plane()
        own = {
            "DEFAULT": {"host": "controller", "state_path": folder},
            "filter_scheduler": {"enabled_filters": [*ENABLED, OUR_KIND, "RoleFilter"]},
            "nova_plugins": {"python": fork_nova(python, folder / "fork"), "timeout": 8},
        }
        names = ["scheduler-worker", "scheduler-nova-bridge"]
        if release in AS_DEPLOYED:
            names.append("scheduler-worker@2")
            own["placement"] = {"auth_type": "", "token": "", "auth_section": "service"}
            own["service"] = cloud.conf["placement"]
        for name in names:
            daemon = cloud.daemon(name.partition("@")[0], name, own, process_group=0)
            cloud.callback(daemon.close)
            cloud.services[name] = daemon.start(wait=False)
        options = conf.load(["--config-file", str(cloud.conf_path)])
        cloud.start_nova(HOSTS)
        admin = Admin(cloud, cloud.enter_context(Client(options)), workers=len(names) - 1)
        admin.wait_for_hosts(len(HOSTS))
        return admin

    def switch_to(release):
        if release not in running:
            stack.close()
            running.clear()
            running[release] = start(release)
        return running[release]

    running = {}
    with contextlib.ExitStack() as stack:
        yield switch_to


@pytest.fixture(scope="module")
def running(admin_of, release):
    return admin_of(release)


@pytest.fixture
def admin(running):
    yield running
    running.wait_for_claims()
