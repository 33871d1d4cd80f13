"""Fixtures for private servers and the project's daemons, and the rules of a test run."""

import contextlib
import gc
import importlib.util
import itertools
import os

import hypothesis
import pytest

import scheduler_worker.cmd  # noqa: F401, which sets numpy up as for a worker
from tests.support.builders import Clock, Cloud
from tests.support.databases import MariaDB, PgBouncer, PostgreSQL
from tests.support.processes import Daemon
from tests.support.rabbitmq import RabbitMQ, RabbitMQ4
from tests.support.servers import NotInstalled, NotWanted
from tests.support.site import Site

# At Python's default, collecting garbage takes a tenth of the time.
gc.set_threshold(100_000)

# Tables are laid out as for a pipe, and not for the terminal in which the tests run.
os.environ["COLUMNS"] = ""

# Each of these has a tox environment of its own.
collect_ignore = ["install", "practice", "releases"]
collect_ignore += [] if importlib.util.find_spec("nova") else ["nova"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def _forbid_skip_in_ci(report):
    """CI installs everything, so a skip there is a test that has silently stopped running."""
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"With CI=true no test may be skipped. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(NotInstalled):
        path, line, _ = report.location
        report.outcome = "skipped"
        report.longrepr = (path, line + 1, f"Skipped: {call.excinfo.value}")
        if call.excinfo.errisinstance(NotWanted):
            return report
    return _forbid_skip_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip_in_ci((yield))


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("on_each_rabbitmq"):
        metafunc.parametrize("rabbitmq", [RabbitMQ, RabbitMQ4], indirect=True)


@pytest.fixture(scope="session")
def shared_server():
    """The session's one server of a class: started on first use, and again if a test ended it."""
    servers = {}
    with contextlib.ExitStack() as stack:

        def running(server_class):
            if server_class not in servers:
                servers[server_class] = stack.enter_context(server_class())
            return servers[server_class].start()

        yield running


@pytest.fixture
def rabbitmq(request, shared_server):
    """The system's release, unless the test has the mark `on_each_rabbitmq`."""
    return shared_server(getattr(request, "param", RabbitMQ))


@pytest.fixture
def rabbitmq4(shared_server):
    return shared_server(RabbitMQ4)


@pytest.fixture
def postgresql(shared_server):
    return shared_server(PostgreSQL)


@pytest.fixture
def pgbouncer(postgresql):
    with PgBouncer(postgresql) as pooler:
        yield pooler


@pytest.fixture
def mariadb(shared_server):
    return shared_server(MariaDB)


@pytest.fixture
def transport_url(rabbitmq):
    """A virtual host for this test alone, so the default topics and exchange are safe to use."""
    with rabbitmq.virtual_host() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgresql", "pgbouncer", "mariadb"])
def database_url(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'test.sqlite'}"
    return request.getfixturevalue(request.param).create_database()


@pytest.fixture
def start_daemon(transport_url, tmp_path):
    """Start a command on the test's virtual host. Its log is shown if the test fails."""
    numbers = itertools.count(1)
    with contextlib.ExitStack() as stack:

        def start(command, config=None, *, wait=True, **options):
            directory = tmp_path / f"{command}-{next(numbers)}"
            daemon = Daemon(command, directory, transport_url, config, **options)
            stack.callback(lambda: print(f"--- {directory.name}\n{daemon.log}"))
            stack.callback(daemon.close)
            return daemon.start(wait=wait)

        yield start


@pytest.fixture
def worker(tmp_path):
    """Makes schedulers that share a ledger and a clock, with no broker."""
    clock = Clock()
    return lambda *reports: Cloud(*reports, ledger_url=f"sqlite:///{tmp_path}/db", clock=clock)


@pytest.fixture
def site(transport_url, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Site(transport_url, tmp_path, stack)


@pytest.fixture
def start_worker(start_daemon):
    return lambda config=None, **options: start_daemon("scheduler-worker", config, **options)
