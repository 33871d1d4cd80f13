"""How the bridge finds and opens Nova's databases, and what it says when it cannot."""

import traceback

import pytest
import sqlalchemy as sa

from scheduler_worker.model.errors import ConfigError, SchedulerUnavailable
from scheduler_worker.openstack.bridge import queries, tables
from scheduler_worker.openstack.bridge.databases import Databases
from tests.support.builders import load_conf
from tests.support.servers import LOOPBACK, free_port

SECRET = "hunter2"


@pytest.fixture
def open_cell(tmp_path):
    """Returns a function that opens a cell's database, given its URL and `[database]` options."""
    api_url = f"sqlite:///{tmp_path}/api.db"
    api = sa.create_engine(api_url, poolclass=sa.NullPool)
    tables.API.create_all(api)

    def open_with(url, **options):
        row = {"id": 1, "uuid": "u", "name": "east", "disabled": False, "database_connection": url}
        with api.begin() as connection:
            connection.execute(tables.cell_mappings.insert().values(row))
        conf = load_conf({"api_database": {"connection": api_url}, "database": options})
        databases = Databases(conf)
        (cell,) = databases.cells()
        return databases.of(cell)

    return open_with


@pytest.fixture
def driver_arguments():
    """Collects the arguments of the next connection to MariaDB, and prevents that connection."""

    def refuse(dialect, record, args, kwargs):
        if dialect.name == "mysql":
            given.update(kwargs)
            raise ConnectionAbortedError

    given = {}
    sa.event.listen(sa.Engine, "do_connect", refuse)
    yield given
    sa.event.remove(sa.Engine, "do_connect", refuse)


BASE = f"mysql+pymysql://nova:p%40ss@{LOOPBACK}:3307/nova_cell0?charset=utf8"
URLS = {
    "a template": (
        "{scheme}://{username}:{password}@{hostname}:{port}/nova?{query}",
        {"connection": BASE},
        {"user": "nova", "password": "p@ss", "port": 3307, "database": "nova", "charset": "utf8"},
    ),
    "braces in a password": (
        f"mysql+pymysql://nova:{{x}}@{LOOPBACK}/nova",
        {"connection": BASE},
        {"password": "{x}"},
    ),
    "another driver": (f"mysql://nova@{LOOPBACK}/nova", {}, {"user": "nova", "read_timeout": 60}),
    "a time-out of its own": (f"{BASE}&read_timeout=5", {}, {"read_timeout": 5}),
    "a plug-in of Nova's": (f"{BASE}&plugin=dbcounter", {}, {"charset": "utf8"}),
    "more parameters": (
        BASE,
        {"connection_parameters": "read_default_group=nova&ssl_ca=/ca.pem"},
        {"charset": "utf8", "read_default_group": "nova", "ssl": {"ca": "/ca.pem"}},
    ),
}


@pytest.mark.parametrize(("url", "options", "expected"), URLS.values(), ids=URLS)
def test_a_url_reaches_the_driver(open_cell, driver_arguments, url, options, expected):
    with pytest.raises(ConfigError):
        open_cell(url, **options).check_schema()
    assert {name: driver_arguments[name] for name in expected} == expected


FAULTS = {
    "no URL": (f"nova:{SECRET}", {}, "not a valid URL"),
    "a bad port": (f"mysql://nova:{SECRET}/nova", {}, "not a valid URL"),
    "another database": (f"oracle://nova:{SECRET}@{LOOPBACK}/nova", {}, "not a valid URL"),
    "an @ in the password": (f"mysql://nova:a@{SECRET}@{LOOPBACK}/nova", {}, "%40"),
    "an unknown parameter": (f"mysql://nova:{SECRET}@{LOOPBACK}:PORT/nova?hue=red", {}, "'hue'"),
    "no server": (f"mysql://nova:{SECRET}@{LOOPBACK}:PORT/nova", {}, "Can't connect"),
    "a template with no base": (
        f"mysql://nova:{SECRET}@{{hostname}}/nova",
        {},
        "[database] connection: must be set",
    ),
    "a template with an unknown part": (
        f"{{scheme}}://nova:{SECRET}@{{server}}/nova",
        {"connection": BASE},
        "cannot fill in",
    ),
}


@pytest.mark.parametrize(("url", "options", "expected"), FAULTS.values(), ids=FAULTS)
def test_a_fault_names_the_cell_and_not_the_password(open_cell, url, options, expected):
    with pytest.raises((ConfigError, SchedulerUnavailable)) as raised:
        open_cell(url.replace("PORT", str(free_port())), **options).check_schema()
    assert expected in str(raised.value) and "cell east" in str(raised.value)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_a_failed_query_names_all_that_the_schema_lacks(open_cell, tmp_path):
    url = f"sqlite:///{tmp_path}/cell.db"
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        tables.CELL.create_all(connection)
        connection.exec_driver_sql("ALTER TABLE compute_nodes RENAME COLUMN pci_stats TO pools")
        connection.exec_driver_sql("DROP TABLE migrations")

    lacks = r"cell east .* has no column compute_nodes.pci_stats, table migrations\. .* Yoga"
    with pytest.raises(ConfigError, match=lacks), open_cell(url).connect() as cell:
        queries.nodes_of(cell, ["host"])
