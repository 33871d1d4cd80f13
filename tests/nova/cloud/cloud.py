"""A small, real Nova cloud on loopback, with no scheduler until one is started."""

import contextlib
import sqlite3
import sys
from pathlib import Path

from tests.nova.cloud import settings
from tests.nova.cloud.stub import Stub
from tests.nova.cloud.web import Api
from tests.support.processes import Daemon, Process, write_config
from tests.support.servers import free_port, is_listening
from tests.support.waiting import wait_until

_PROJECT_ROOT = Path(__file__).parents[3]
# Each of Nova's services takes seconds of CPU to import, and they all start at once.
_START_DEADLINE = 600
# The cell's URL is `[database] connection`, by way of a template as deployment tools write them.
_TEMPLATES = {
    "sqlite": "{scheme}:////{path}?{query}",
    "mysql+pymysql": "{scheme}://{username}@{hostname}:{port}/{path}",
}


class Cloud(contextlib.ExitStack):
    """Nothing runs until it is asked for, and everything ends with the `with` block.

    `python` has Nova and Placement, of any release from Yoga on. It needs nothing of ours.
    """

    def __init__(
        self, directory, transport_url, config=None, database_server=None, python=sys.executable
    ):
        super().__init__()
        self.python = python
        self.directory = Path(directory)
        self.transport_url = transport_url
        self.services = {}
        self.nova = Api(free_port(), "compute 2.90")  # the newest that Yoga has
        self.placement = Api(free_port(), "placement 1.39")
        self.stub = self.enter_context(Stub())
        self.databases = {
            name: database_server.create_database() if database_server else self.new_sqlite(name)
            for name in ("placement", "api", "cell0", "cell1")
        }
        self.conf = settings.nova_conf(
            self.directory, transport_url, self.databases, self.placement.url, self.stub.url
        )
        self.conf_layers = self.conf, config or {}
        self.conf_path = write_config(self.directory / "nova.conf", *self.conf_layers)
        write_config(
            self.directory / "placement.conf", settings.placement_conf(self.databases["placement"])
        )

    def new_sqlite(self, name, like=None):
        path = self.directory / f"{name}.db"
        with contextlib.closing(sqlite3.connect(path)) as database:
            if like:
                with contextlib.closing(sqlite3.connect(self.directory / f"{like}.db")) as source:
                    source.backup(database)
            database.execute("PRAGMA journal_mode=WAL")
        return f"sqlite:///{path}?timeout=60"

    def start_placement(self):
        self.start("placement", self.placement.port)
        self._wait_for_placement()

    def start_control_plane(self, placement_processes=1):
        """Placement and Nova's databases: enough for a scheduler, but no server can boot."""
        template = _TEMPLATES[self.databases["cell1"].partition(":")[0]]
        self.start("placement", self.placement.port, placement_processes)
        self.manage(
            "api_db sync",
            f"cell_v2 map_cell0 --database_connection {self.databases['cell0']}",
            f"cell_v2 create_cell --name cell1 --database_connection {template}",
            "db sync",
        )
        self._wait_for_placement()

    def start_nova(self, hosts):
        """The conductor, the API and a nova-compute for each host. No host is mapped to a cell."""
        self.start("conductor")
        self.start_computes(hosts)
        self.wait_for_computes(hosts)
        self.start("api", self.nova.port)
        self.wait_for(lambda: is_listening(self.nova.port), "nova-api")

    def start_computes(self, hosts, *config_files):
        for host in hosts:
            folder = self.directory / host
            folder.mkdir()
            (folder / "compute_id").write_text(settings.uuid_of(host))
            own = {"DEFAULT": {"host": host, "state_path": folder}}
            self.start("compute", *config_files, write_config(folder / "host.conf", own), name=host)

    def wait_for_computes(self, hosts):
        self.placement("PUT", "/resource_classes/CUSTOM_WIDGET")
        self.wait_for(lambda: self._count_child_providers() == 2 * len(hosts), "the compute nodes")

    def start(self, service, *arguments, name=None):
        name = name or service
        self.services[name] = self.enter_context(self._process(name, service, arguments))
        return self.services[name]

    def manage(self, *commands):
        with self._process("manage", "manage", commands) as process:
            self.wait_for(lambda: not process.is_running, "nova-manage")
            assert process.wait_exit() == 0, process.log

    def daemon(self, command, name, config=None, **options):
        """One of the project's commands on the cloud's nova.conf. The caller starts and ends it."""
        args = ["--config-file", self.conf_path]
        return Daemon(
            command, self.directory / name, self.transport_url, config, args=args, **options
        )

    def wait_for(self, condition, what):
        def holds():
            for name, service in self.services.items():
                assert service.is_running, f"{name} has ended:\n{service.log[-3000:]}"
            return condition()

        return wait_until(holds, what, timeout=_START_DEADLINE)

    def _wait_for_placement(self):
        self.wait_for(lambda: is_listening(self.placement.port), "Placement")

    def _process(self, name, service, arguments):
        command = [self.python, "-m", "tests.nova.cloud.services", service, self.directory]
        # Nova's queue manager fails if the leader of its process group has gone, and would give
        # the computes of one machine the same reply queue.
        env = {"OS_OSLO_MESSAGING_RABBIT__PROCESSNAME": name}
        options = {"cwd": _PROJECT_ROOT, "process_group": 0, "env": env}
        return Process([*command, *arguments], self.directory / f"{name}.log", **options)

    def _count_child_providers(self):
        found = self.placement("GET", "/resource_providers?resources=CUSTOM_WIDGET:1")
        return len(found["resource_providers"])
