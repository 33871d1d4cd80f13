"""The ledger behind a pooler, and on servers that answer but cannot take its writes."""

import contextlib
import gc
import signal

import psutil
import pytest
import sqlalchemy

from scheduler_worker.model.records import Aggregate
from scheduler_worker.storage.ledger import Ledger, LedgerUnavailable
from tests.support.databases import Galera, PgBouncer, PostgreSQL
from tests.support.waiting import wait_until

RECORD = {(Aggregate, "kept"): Aggregate("kept")}


@pytest.fixture
def open_ledger():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(contextlib.closing(Ledger(*arguments)))


@pytest.fixture
def ledger_in_use(open_ledger):
    def opened(url):
        ledger = open_ledger(url, 30)
        ledger.migrate()
        write(ledger)
        return ledger

    return opened


def write(ledger):
    with ledger.transaction() as transaction:
        transaction.write(RECORD)
    return transaction.update


def failure_of(ledger):
    with pytest.raises(LedgerUnavailable) as failure:
        write(ledger)
    assert str(failure.value) == "The ledger is unavailable."
    return failure.value


def assert_refused_for_good(ledger, reason):
    """Not as a conflict, which a worker would try again until its time is up."""
    for _ in "the old connection", "a new one":
        failure = failure_of(ledger)
        assert type(failure) is LedgerUnavailable
        assert reason in failure.detail


def assert_recovers_on_a_new_connection(ledger):
    update = wait_until(lambda: write(ledger), ignore=LedgerUnavailable)
    assert (update.is_complete, update.changes) == (True, RECORD)


def test_a_poolers_next_client_finds_the_session_untouched(postgresql, ledger_in_use):
    traces = "SELECT name FROM pg_settings WHERE source = 'session' AND name LIKE '%timeout'"
    traces += " UNION SELECT name FROM pg_prepared_statements"
    with PgBouncer(postgresql, sessions=1) as pooler:
        url = pooler.create_database()
        for ledger in 10 * [ledger_in_use(url), ledger_in_use(url)]:
            write(ledger)

        engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
        with engine.connect() as connection:
            assert connection.scalars(sqlalchemy.text(traces)).all() == []


def test_a_restart_that_the_pooler_hides_is_noticed(postgresql, pgbouncer, ledger_in_use):
    ledger = ledger_in_use(pgbouncer.create_database())

    postgresql.restart()

    assert "restarted or replaced" in failure_of(ledger).detail
    assert_recovers_on_a_new_connection(ledger)


def test_the_wait_for_one_of_a_poolers_sessions_ends(postgresql, ledger_in_use, open_ledger):
    with PgBouncer(postgresql, sessions=1) as pooler:
        url = pooler.create_database()
        with ledger_in_use(url).transaction():
            assert "timeout" in failure_of(open_ledger(url, 1)).detail.lower()


def test_a_standby_is_unavailable_until_it_is_promoted(ledger_in_use):
    with PostgreSQL() as server, PgBouncer(server) as pooler:
        direct, pooled = (ledger_in_use(each.create_database()) for each in (server, pooler))
        server.stop()
        (server.directory / "data" / "standby.signal").touch()
        server.start()

        for ledger in direct, pooled:
            failure_of(ledger)  # finds the restart
            assert_refused_for_good(ledger, "read-only transaction")

        server.execute("SELECT pg_promote()")
        for ledger in direct, pooled:
            assert_recovers_on_a_new_connection(ledger)


def test_a_postgresql_that_is_shutting_down_is_unavailable(postgresql, ledger_in_use, open_ledger):
    url = postgresql.create_database()
    # This kind of shutdown lasts until the last client has left.
    with contextlib.closing(ledger_in_use(url)):
        postgresql.send_signal(signal.SIGTERM)
        wait_until(lambda: not postgresql.is_ready())

        assert_refused_for_good(open_ledger(url), "shutting down")
    postgresql.wait_exit()


def test_a_mariadb_that_has_become_a_read_only_replica_is_unavailable(mariadb, ledger_in_use):
    url = sqlalchemy.make_url(mariadb.create_database())
    # Root may write even to a replica.
    mariadb.execute(f"GRANT ALL ON {url.database}.* TO {url.database}@localhost IDENTIFIED BY 'x'")
    url = url.set(username=url.database, password="x")
    ledger = ledger_in_use(url.render_as_string(hide_password=False))

    mariadb.execute("SET GLOBAL read_only = ON")
    try:
        assert_refused_for_good(ledger, "read-only")
    finally:
        mariadb.execute("SET GLOBAL read_only = OFF")

    assert_recovers_on_a_new_connection(ledger)


def test_a_galera_node_outside_the_primary_component_is_unavailable(ledger_in_use, request):
    with Galera() as node:
        ledger = ledger_in_use(node.create_database())
        with Galera(peer=node) as other:
            other.kill()
        wait_until(lambda: node.status("cluster_status") == "non-Primary")
        # The collector would in the end close a connection that the ledger had left open.
        gc.disable()
        request.addfinalizer(gc.enable)

        assert_refused_for_good(ledger, "1047")

        peers = [each.raddr for each in psutil.Process().net_connections() if each.raddr]
        assert node.port not in [peer.port for peer in peers]
        node.become_primary()
        assert_recovers_on_a_new_connection(ledger)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("postgresql", {"database": "absent"}, '"absent" does not exist'),
        ("postgresql", {"query": {"colour": "red"}}, "colour"),
        ("mariadb", {}, "Access denied"),
        ("mariadb", {"query": {"colour": "red"}}, "colour"),
        ("mariadb", {"query": {"ssl_ca": "absent.pem"}}, "No such file"),
        ("mariadb", {"password": "hunter2\N{EURO SIGN}"}, "UnicodeEncodeError"),
    ],
)
def test_a_failure_to_connect_has_its_reason_and_no_password(
    kind, changes, reason, request, open_ledger
):
    url = sqlalchemy.make_url(request.getfixturevalue(kind).create_database())
    url = url.set(**{"password": "hunter2"} | changes)

    detail = failure_of(open_ledger(url.render_as_string(hide_password=False))).detail

    assert reason in detail
    assert "hunter2" not in detail and "20ac" not in detail
