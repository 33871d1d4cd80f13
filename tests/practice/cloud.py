"""A real Nova cloud in which to practise the manual's jobs. docs/try-it.rst describes it."""

import contextlib
import sqlite3

import amqp
import kombu
from keystoneauth1 import identity, session

from tests.practice import controller
from tests.practice.glance import Glance
from tests.practice.units import Units
from tests.releases.admin import HOST, Admin
from tests.releases.keystone_cloud import KeystoneCloud
from tests.releases.keystone_service import REGION
from tests.support.prometheus import Exporters, as_in_kolla, scraping
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import wait_until

RACKS = {"r1": ["cn-1", "cn-2"], "r2": ["cn-3", "cn-4"], "r3": ["cn-5", "cn-6"]}
HOSTS = [host for hosts in RACKS.values() for host in hosts]
FLAVORS = {
    "small": {"vcpus": 2, "ram": 4096, "disk": 20},
    "medium": {"vcpus": 4, "ram": 8192, "disk": 40},
    "large": {"vcpus": 8, "ram": 16384, "disk": 80},
    "huge": {"vcpus": 16, "ram": 61440, "disk": 160},
}
# No two servers of a host are of one size, so that no plan depends on the order of their UUIDs.
SERVERS = {
    "db-1": ("large", "cn-1"),
    "web-1": ("small", "cn-1"),
    "app-1": ("medium", "cn-2"),
    "cache-1": ("large", "cn-2"),
    "db-2": ("large", "cn-3"),
    "app-2": ("medium", "cn-3"),
    "web-2": ("small", "cn-3"),
    "app-3": ("medium", "cn-4"),
    "db-3": ("large", "cn-5"),
    "web-3": ("small", "cn-5"),
    "cache-2": ("large", "cn-6"),
}
CONFIG = {
    "DEFAULT": {"compute_driver": "fake.PlainHypervisor", "report_interval": 2},
    # A host goes on counting a finished build for up to a minute, which would sway the examples.
    "filter_scheduler": {"io_ops_weight_multiplier": 0},
}
_CPUS_OF_A_HOST = 16
# The share of its vCPUs that a server keeps busy.
_QUIET, _BUSY = 0.125, 0.97


class PracticeCloud(KeystoneCloud):
    """`root` stands for `/` on a controller, and Nova's own files are in its `nova` folder."""

    def __init__(self, root):
        self.root = root
        for folder in "nova", "bin", "home", "etc/nova", "etc/default", "srv/backup":
            (root / folder).mkdir(parents=True)
        super().__init__(root / "nova", RabbitMQ(), CONFIG, cells={"cell1": HOSTS})
        self.admin = Admin(self, None, workers=1)
        self.busy = set()

    def start_everything(self):
        self.enter_context(self._broker)
        targets = [target for host in HOSTS for target in as_in_kolla(host, host)]
        exporters = Exporters(_CPUS_OF_A_HOST, self._busy_cpus)
        super().start_everything()
        load = self.enter_context(scraping(exporters, targets, every=1)).options()
        self.manage("cell_v2 discover_hosts")
        self._add_glance()
        self._work_in_the_shop()
        for name, sizes in FLAVORS.items():
            self.nova("POST", "/flavors", {"flavor": {"id": name, "name": name, **sizes}})
        for rack, hosts in RACKS.items():
            self._add_rack(rack, hosts)
        self._apart = self.admin.group_hint("anti-affinity")
        self.units = self.enter_context(
            Units(self.root, self._process("nova-scheduler", "scheduler", ()))
        )
        controller.write_operators_files(
            self.root, self.conf_path, self.login(project="shop"), load
        )

    def reset(self, is_switched):
        """Put the hosts, the servers and the scheduler as the manual's examples find them."""
        self.units.stop_all()
        self.busy.clear()
        controller.install_scheduler(self.root)
        for host in HOSTS:
            self.services[host].start()
        self.units.start("scheduler-nova" if is_switched else "nova-scheduler")
        # A call that is sent before any scheduler has made the queue is lost.
        wait_until(self._has_scheduler, "a scheduler", ignore=amqp.NotFound)
        self._enable_hosts()
        self._put_servers_back()

    def wait_for_computes(self, hosts):
        def count():
            found = self.placement("GET", "/resource_providers?resources=VCPU:1")
            return len(found["resource_providers"])

        self.wait_for(lambda: count() == len(hosts), "the compute nodes")

    def _has_scheduler(self):
        with kombu.Connection(self.transport_url.replace("rabbit:", "amqp:")) as broker:
            return broker.channel().queue_declare("scheduler", passive=True).consumer_count

    def _busy_cpus(self, host):
        query = "SELECT uuid, display_name, vcpus FROM instances WHERE host = ? AND NOT deleted"
        with contextlib.closing(sqlite3.connect(self.directory / "cell1.db")) as database:
            servers = database.execute(query, [host]).fetchall()
        return {
            uuid: vcpus * (_BUSY if name in self.busy else _QUIET) for uuid, name, vcpus in servers
        }

    def _add_glance(self):
        url = self.enter_context(Glance()).url
        service = self.keystone("POST", "/services", {"service": {"type": "image"}})["service"]
        endpoint = {"service_id": service["id"], "region_id": REGION, "interface": "public"}
        self.keystone("POST", "/endpoints", {"endpoint": endpoint | {"url": url}})

    def _work_in_the_shop(self):
        """The `openstack` command finds servers by name only in the project that it logs in to."""
        (user,) = self.keystone("GET", "/users?name=admin")["users"]
        (role,) = self.keystone("GET", "/roles?name=admin")["roles"]
        project = self.projects["shop"]
        self.keystone("PUT", f"/projects/{project}/users/{user['id']}/roles/{role['id']}")
        self._session = session.Session(identity.Password(**self.login(project="shop")))

    def _add_rack(self, rack, hosts):
        aggregate = self.nova("POST", "/os-aggregates", {"aggregate": {"name": rack}})["aggregate"]
        path = f"/os-aggregates/{aggregate['id']}/action"
        self.nova("POST", path, {"set_metadata": {"metadata": {"rack": rack}}})
        for host in hosts:
            self.nova("POST", path, {"add_host": {"host": host}})

    def _enable_hosts(self):
        def services():
            return self.nova("GET", "/os-services?binary=nova-compute")["services"]

        for service in services():
            if service["forced_down"]:
                # Nova refuses this until the host has cleaned up after its evacuation.
                wait_until(
                    lambda host=service["host"]: not self.admin.set_forced_down(host, False),
                    ignore=RuntimeError,
                )
            if service["status"] != "enabled":
                self.admin.set_status(service["host"], "enabled")
        wait_until(lambda: all(each["state"] == "up" for each in services()), "the heartbeats")

    def _put_servers_back(self):
        missing = dict(SERVERS)
        for server in self.nova("GET", "/servers/detail")["servers"]:
            place = server["flavor"]["original_name"], server[HOST]
            is_as_it_was = missing.get(server["name"]) == place and server["status"] == "ACTIVE"
            # `plan relieve` would pass over a server that has moved and come back.
            moves = self.nova("GET", f"/os-migrations?instance_uuid={server['id']}")["migrations"]
            if is_as_it_was and not moves:
                del missing[server["name"]]
            else:
                self.admin.delete(server)
        for name, (flavor, host) in missing.items():
            hints = self._apart if name.startswith("db-") else None
            self.admin.boot(flavor, hints, name=name, host=host)
