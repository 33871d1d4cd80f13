"""Private PostgreSQL and MariaDB servers, a pooler and a Galera node."""

import glob
import importlib.util
import os
import pwd
import secrets
import signal
import subprocess

import sqlalchemy

from tests.support.processes import write_config
from tests.support.servers import LOOPBACK, NotInstalled, Server, find_program, free_port


class Database(Server):
    driver: str
    url_template: str
    admin_database: str

    def __init__(self):
        if importlib.util.find_spec(self.driver) is None:
            raise NotInstalled(f"the Python package {self.driver} is not installed")
        super().__init__()

    def url(self, database):
        return self.url_template.format(address=f"{LOOPBACK}:{self.port}", database=database)

    def create_database(self, name=None):
        """The SQLAlchemy URL of a new, empty database."""
        name = name or f"test_{secrets.token_hex(4)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def execute(self, statement):
        engine = sqlalchemy.create_engine(
            self.url(self.admin_database),
            isolation_level="AUTOCOMMIT",
            poolclass=sqlalchemy.NullPool,
        )
        with engine.connect() as connection:
            result = connection.execute(sqlalchemy.text(statement))
            return result.all() if result.returns_rows else None

    def is_ready(self):
        try:
            return bool(self.execute("SELECT 1"))
        except sqlalchemy.exc.OperationalError:
            return False

    def _run(self, *command, **options):
        done = subprocess.run(command, cwd=self.directory, capture_output=True, **options)
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed: {(done.stdout + done.stderr).decode()}")

    def _leave_root(self):
        """PostgreSQL and PgBouncer refuse to run as root."""
        if os.geteuid() != 0:
            return {}
        nobody = pwd.getpwnam("nobody")
        os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)
        return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class PostgreSQL(Database):
    driver = "psycopg"
    url_template = "postgresql+psycopg://postgres@{address}/{database}"
    admin_database = "postgres"
    # SIGTERM would wait for every client to leave.
    stop_signal = signal.SIGINT

    def install(self):
        folders = "/usr/lib/postgresql/*/bin", "/usr/pgsql-*/bin"
        initdb, server = find_program("initdb", *folders), find_program("postgres", *folders)
        account = self._leave_root()
        data = self.directory / "data"
        self._run(
            *(initdb, "--no-sync", "--auth=trust", "--username=postgres"),
            *("--encoding=UTF8", "--locale=C", data),
            **account,
        )
        # The shared memory of a killed server would otherwise stay behind.
        settings = "--dynamic_shared_memory_type=mmap", "--unix_socket_directories="
        return [server, "-D", data, "-h", LOOPBACK, "-p", self.port, *settings], account

    def close(self):
        if self.is_running:
            self.send_signal(signal.SIGQUIT)
            self.wait_exit()
        super().close()


class PgBouncer(Database):
    """In transaction mode, with so few sessions that its clients are sure to share them."""

    driver = PostgreSQL.driver
    url_template = PostgreSQL.url_template
    admin_database = PostgreSQL.admin_database

    def __init__(self, postgresql, sessions=2):
        self._target = f"host={LOOPBACK} port={postgresql.port} user=postgres pool_size={sessions}"
        super().__init__()

    def install(self):
        program = find_program("pgbouncer", "/usr/sbin")
        settings = {
            "listen_addr": LOOPBACK,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            "server_round_robin": 1,
            "server_login_retry": 1,
            # Only a client's own patience ends its wait for a session.
            "query_wait_timeout": 0,
        }
        sections = {"databases": {"*": self._target}, "pgbouncer": settings}
        path = write_config(self.directory / "pgbouncer.ini", sections)
        path.chmod(0o644)
        return [program, path], self._leave_root()


class MariaDB(Database):
    driver = "pymysql"
    url_template = "mysql+pymysql://root@{address}/{database}"
    admin_database = "mysql"

    def install(self):
        installer = find_program("mariadb-install-db")
        server = find_program("mariadbd", "/usr/sbin", "/usr/libexec")
        settings = [
            "--no-defaults",
            f"--datadir={self.directory / 'data'}",
            f"--tmpdir={self.directory}",
            "--innodb-log-file-size=16M",
            *(["--user=root"] if os.geteuid() == 0 else []),
        ]
        self._run(installer, *settings, "--auth-root-authentication-method=normal")
        return [
            server,
            *settings,
            f"--bind-address={LOOPBACK}",
            f"--port={self.port}",
            f"--socket={self.directory / 'socket'}",
            "--character-set-server=utf8mb4",
        ], {}


class Galera(MariaDB):
    """The first node of a cluster, or one that joins `peer` and gets only later writes."""

    def __init__(self, peer=None):
        self.cluster_address = f"{LOOPBACK}:{free_port()}"
        self._peer = peer
        super().__init__()

    def status(self, name):
        return self._control(f"SHOW STATUS LIKE 'wsrep_{name}'")[1]

    def become_primary(self):
        self._control("SET GLOBAL wsrep_provider_options = 'pc.bootstrap=true'")

    def _control(self, statement):
        """Outside the primary component, a node refuses the queries that SQLAlchemy opens with."""
        driver = importlib.import_module(self.driver)
        with driver.connect(host=LOOPBACK, port=self.port, user="root") as connection:
            cursor = connection.cursor()
            cursor.execute(statement)
            return cursor.fetchone()

    def is_ready(self):
        return super().is_ready() and self.status("local_state_comment") == "Synced"

    def install(self):
        providers = glob.glob("/usr/lib*/galera*/libgalera_smm.so")
        if not providers:
            raise NotInstalled("Galera is not installed")
        command, options = super().install()
        if self._peer:
            # A node that claims to be up to date is sent no copy of the data.
            uuid, seqno = map(self._peer.status, ("cluster_state_uuid", "last_committed"))
            state = f"version: 2.1\nuuid: {uuid}\nseqno: {seqno}\n"
            (self.directory / "data/grastate.dat").write_text(state)
            command.append(f"--wsrep-start-position={uuid}:{seqno}")
        provider_options = (
            f"gmcast.listen_addr=tcp://{self.cluster_address};"
            f"ist.recv_addr={LOOPBACK}:{free_port()};gcache.size=8M"
        )
        return [
            *command,
            "--binlog-format=ROW",
            "--wsrep-on",
            f"--wsrep-provider={providers[0]}",
            f"--wsrep-provider-options={provider_options}",
            f"--wsrep-node-address={LOOPBACK}",
            f"--wsrep-cluster-address=gcomm://{self._peer.cluster_address if self._peer else ''}",
            "--wsrep-sst-method=skip",
        ], options
