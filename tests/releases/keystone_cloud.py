"""A Nova cloud as sites run one: behind a real Keystone, with two cells that each have a bus."""

import contextlib
from pathlib import Path

from keystoneauth1 import identity, session

from scheduler_worker import conf
from scheduler_worker.client import Client
from tests.nova.cloud import settings
from tests.nova.cloud.cloud import Cloud
from tests.nova.cloud.replica import Replica
from tests.nova.cloud.web import Api, Proxy
from tests.releases.admin import Admin
from tests.releases.environments import LATEST, python_of
from tests.releases.keystone_service import PASSWORD, REGION
from tests.support.processes import Process, write_config
from tests.support.servers import LOOPBACK, free_port, is_listening

CELLS = {"cell1": ["compute1", "compute2"], "cell2": ["compute3", "compute4"]}
SHORT_TOKEN_SECONDS = 20


class KeystoneCloud(Cloud):
    """The catalog's public endpoint of Nova is `proxy`, so a test can spoil an operator's calls."""

    def __init__(self, directory, broker, config, release=LATEST, cells=CELLS):
        super().__init__(directory, None, config, python=python_of(release))
        self._cells = cells
        self._broker = broker
        self.short_lived_port = free_port()
        self.keystone = Api(free_port(), "", "/v3", self.token)
        self.nova = Api(self.nova.port, "compute 2.90", "/v2.1", self.token)
        self.placement = Api(self.placement.port, "placement 1.39", token=self.token)
        self._session = session.Session(identity.Password(**self.login()))

    def login(self, user="admin", project="admin", short_lived=False):
        port = self.short_lived_port if short_lived else self.keystone.port
        return {
            "auth_url": f"http://{LOOPBACK}:{port}/v3",
            "username": user,
            "password": PASSWORD,
            "project_name": project,
            "user_domain_name": "Default",
            "project_domain_name": "Default",
        }

    def start_everything(self):
        """But for a scheduler."""
        self.transport_url = self.enter_context(self._broker.virtual_host())
        self.proxy = self.enter_context(Proxy(Api(self.nova.port, "")))
        self._start_keystone()
        self._configure()
        self.start("placement", self.placement.port)
        cell_files = self._create_cells()
        self._fill_keystone()
        self._wait_for_placement()
        self.start("conductor")
        for cell, hosts in self._cells.items():
            self.start("conductor", cell_files[cell], name=f"conductor-{cell}")
            self.start_computes(hosts, cell_files[cell])
        self.start("api", self.nova.port, "with Keystone")
        self.wait_for_computes([host for hosts in self._cells.values() for host in hosts])
        self.wait_for(lambda: is_listening(self.nova.port), "nova-api")

    def token(self):
        return self._session.get_token()

    def _start_keystone(self):
        keys = {"key_repository": self.directory / "fernet"}
        config = {
            "DEFAULT": {"transport_url": self.transport_url, "log_options": False},
            "database": {"connection": self.new_sqlite("keystone")},
            "oslo_messaging_notifications": {"driver": "noop"},
            "cache": {"enabled": True, "backend": "dogpile.cache.memory"},
            "identity": {"password_hash_rounds": 4},
            **dict.fromkeys(("fernet_tokens", "fernet_receipts", "credential"), keys),
        }
        write_config(self.directory / "keystone.conf", config)
        program = python_of("keystone"), "-m", "tests.releases.keystone_service"
        ports = self.keystone.port, self.short_lived_port
        self.services["keystone"] = self.enter_context(
            Process(
                [*program, self.directory, *ports, SHORT_TOKEN_SECONDS],
                self.directory / "keystone.log",
                cwd=Path(__file__).parents[2],
            )
        )

    def _configure(self):
        service_user = self.login("nova", "service") | {"auth_type": "password"}
        checks_tokens = {"keystone_authtoken": service_user | {"interface": "internal"}}
        self.conf |= checks_tokens | {
            "placement": service_user | {"region_name": REGION},
            "keystone": {},
        }
        self.conf["DEFAULT"]["transport_url"] = self.transport_url
        self.conf["database"]["connection"] = self.databases["cell0"]
        write_config(self.conf_path, *self.conf_layers)
        write_config(
            self.directory / "placement.conf",
            settings.placement_conf(self.databases["placement"]),
            checks_tokens | {"api": {"auth_strategy": "keystone"}},
        )

    def _create_cells(self):
        """Returns the config file that each cell's services add to nova.conf."""
        self.databases["cell2"] = self.new_sqlite("cell2")
        files, commands = {}, []
        for cell in CELLS:
            bus, database = self.enter_context(self._broker.virtual_host()), self.databases[cell]
            own = {"DEFAULT": {"transport_url": bus}, "database": {"connection": database}}
            files[cell] = write_config(self.directory / f"{cell}.conf", own)
            commands.append(
                f"cell_v2 create_cell --name {cell} --transport-url {bus} "
                f"--database_connection {database}"
            )
        cell0 = f"cell_v2 map_cell0 --database_connection {self.databases['cell0']}"
        self.manage("api_db sync", cell0, *commands, "db sync --local_cell")
        for cell in CELLS:
            self.new_sqlite(cell, like="cell0")
        return files

    def _fill_keystone(self):
        def create(kind, **fields):
            return self.keystone("POST", f"/{kind}s", {kind: fields})[kind]["id"]

        ports = self.keystone.port, self.short_lived_port
        self.wait_for(lambda: all(map(is_listening, ports)), "Keystone")
        roles = {each["name"]: each["id"] for each in self.keystone("GET", "/roles")["roles"]}
        self.projects = {}
        for user, project, names in ("nova", "service", "admin service"), ("dev", "shop", "member"):
            project_id = self.projects[project] = create("project", name=project)
            user_id = create("user", name=user, password=PASSWORD)
            for name in names.split():
                self.keystone("PUT", f"/projects/{project_id}/users/{user_id}/roles/{roles[name]}")
        for kind, public, internal in (
            ("compute", f"{self.proxy.url}/v2.1", self.nova.url),
            ("placement", self.placement.url, self.placement.url),
        ):
            service = {"service_id": create("service", type=kind, name=kind), "region_id": REGION}
            create("endpoint", interface="public", url=public, **service)
            create("endpoint", interface="internal", url=internal, **service)
        self._session.invalidate()


@contextlib.contextmanager
def with_one_replica(directory, broker, config, release, cells, replicas_own):
    """Starts a cloud and a scheduler-nova named `controller`, and yields the cloud's `Admin`."""
    with KeystoneCloud(directory, broker, config, release, cells) as cloud:
        cloud.start_everything()
        ledger = {"ledger": {"connection": cloud.new_sqlite("ledger")}}
        replica = Replica(cloud, "controller", ledger, replicas_own)
        cloud.callback(replica.close)
        cloud.services["controller"] = replica.start()
        client = cloud.enter_context(Client(conf.load(["--config-file", str(cloud.conf_path)])))
        admin = Admin(cloud, client, workers=1)
        admin.wait_for_hosts(sum(map(len, cells.values())))
        yield admin
