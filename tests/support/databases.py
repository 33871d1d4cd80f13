"""Private PostgreSQL and MariaDB servers."""

import importlib.util
import os
import pwd
import secrets
import signal
import subprocess

import sqlalchemy

from tests.support.servers import LOOPBACK, NotInstalled, Server, find_program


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

    def _leave_root(self):
        """PostgreSQL refuses to run as root."""
        if os.geteuid() != 0:
            return {}
        nobody = pwd.getpwnam("nobody")
        os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)
        return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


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
