"""The same tests of the ledger on real SQLite, PostgreSQL (also behind PgBouncer) and MariaDB."""

import contextlib
import itertools
import math
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import sqlalchemy

from scheduler_worker.model.errors import ConfigError
from scheduler_worker.model.records import Aggregate, Claim, Update
from scheduler_worker.storage.ledger import (
    Ledger,
    LedgerConflict,
    LedgerInService,
    LedgerUnavailable,
    UnreadableRecord,
    store,
)
from tests.support.history import noise
from tests.support.manage import manage
from tests.support.processes import write_config
from tests.support.servers import LOOPBACK, free_port
from tests.support.waiting import wait_until

SERVERS = ["postgresql", "pgbouncer", "mariadb"]
on_servers = pytest.mark.parametrize("database_url", SERVERS, indirect=True)


@pytest.fixture
def open_ledger(database_url):
    with contextlib.ExitStack() as stack:

        def opened(timeout=30):
            return stack.enter_context(contextlib.closing(Ledger(database_url, timeout)))

        opened().migrate()
        yield opened


def aggregates(*ids, **fields):
    return {(Aggregate, id): Aggregate(id, **fields) for id in ids}


def tombstones(*ids):
    return dict.fromkeys(aggregates(*ids))


def transact(ledger, changes=()):
    with ledger.transaction() as transaction:
        transaction.write(dict(changes))
    return transaction.update


def run_sql(url, *statements):
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    with engine.begin() as connection:
        result = [connection.exec_driver_sql(statement) for statement in statements][-1]
        return result.all() if result.returns_rows else None


def test_a_worker_hears_what_others_wrote_once_and_its_own_writes_never(open_ledger):
    ours, theirs = open_ledger(), open_ledger()
    assert transact(ours, aggregates("old", "kept")) == Update(is_complete=True)

    update = transact(theirs, aggregates("new") | tombstones("old"))

    assert update == Update(aggregates("old", "kept"), is_complete=True)
    assert transact(ours) == Update(aggregates("new") | tombstones("old"))
    assert transact(ours) == transact(theirs) == Update()
    assert transact(open_ledger()) == Update(aggregates("kept", "new"), is_complete=True)
    assert ours.id == theirs.id is not None


def test_a_transaction_that_fails_stores_nothing_and_its_update_comes_again(open_ledger):
    ours, theirs = open_ledger(), open_ledger()
    transact(ours)
    transact(theirs, aggregates("theirs"))

    with pytest.raises(ZeroDivisionError), ours.transaction() as transaction:
        transaction.write(aggregates("ours"))
        raise ZeroDivisionError

    assert transact(theirs) == Update()
    assert transact(ours) == Update(aggregates("theirs"))


# MariaDB would take the clash for a record to replace.
@pytest.mark.parametrize("database_url", ["sqlite", "postgresql"], indirect=True)
def test_a_write_that_fails_half_way_stores_nothing(open_ledger, database_url):
    ledger = open_ledger()
    run_sql(database_url, "CREATE UNIQUE INDEX one_at_a_time ON scheduler_records (sequence)")

    with pytest.raises(LedgerUnavailable):
        transact(ledger, aggregates("first", "second"))

    transact(open_ledger(), aggregates("other"))
    assert transact(ledger).changes == aggregates("other")


def test_a_ledger_without_its_head_row_grants_no_transaction(open_ledger, database_url):
    run_sql(database_url, "DELETE FROM scheduler_head")

    with pytest.raises(LedgerUnavailable, match="lost its head row"):
        transact(open_ledger())


def test_transactions_are_serial_so_no_update_is_lost(open_ledger):
    def count_to_25(ledger):
        total = 0
        for _ in range(25):
            with ledger.transaction() as transaction:
                if latest := transaction.update.changes.get((Aggregate, "total")):
                    total = int(latest.name)
                total += 1
                transaction.write(aggregates("total", name=str(total)))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count_to_25, [open_ledger() for _ in range(4)]))

    assert transact(open_ledger()).changes == aggregates("total", name="100")


@pytest.mark.parametrize(
    "fields",
    [{"name": "\0\ud800🗄"}, {"name": "\0\\x00'\"%s"}, {"name": "null"}, {"as_of": math.inf}],
)
def test_any_text_or_number_is_stored_exactly(open_ledger, fields):
    ids = "rack", "RACK", "rack ", "räck", "a\0b", "\ud800", "'; DROP TABLE x; --%s", "🗄" * 255
    changes = aggregates(*ids, metadata={"k": "v" * 100_000}, **fields)

    transact(open_ledger(), changes)

    assert transact(open_ledger()).changes == changes


def test_an_id_of_any_length_is_stored_and_deleted(open_ledger):
    ours, theirs = open_ledger(), open_ledger()
    ids = "", *(noise(100_000) + ending for ending in "ab")
    transact(ours, aggregates(*ids))
    assert transact(theirs).changes == aggregates(*ids)

    transact(ours, tombstones(*ids[:2]))

    assert transact(theirs).changes == tombstones(*ids[:2])
    assert transact(open_ledger()).changes == aggregates(ids[2])


def test_a_thousand_claims_are_written_in_one_transaction(open_ledger):
    claims = {(Claim, str(n)): Claim(str(n), "uuid", "host", "node", 1.0, 2.0) for n in range(1000)}

    transact(open_ledger(), claims)

    assert transact(open_ledger()).changes == claims


def test_old_tombstones_go_and_a_worker_that_missed_them_reads_everything(
    open_ledger, database_url, monkeypatch
):
    monkeypatch.setattr(store, "TOMBSTONE_SECONDS", 0)
    busy, late = open_ledger(), open_ledger()
    transact(busy, aggregates("gone", "kept"))
    transact(late)

    transact(busy, tombstones("gone"))
    for _ in range(2):
        transact(busy)

    assert run_sql(database_url, "SELECT count(*) FROM scheduler_records") == [(1,)]
    assert transact(late) == Update(aggregates("kept"), is_complete=True)
    assert transact(busy) == Update()


@pytest.mark.parametrize("change", ["ledger_id = 'another'", "sequence = 0"])
def test_a_ledger_that_was_replaced_or_set_back_is_noticed(open_ledger, database_url, change):
    ledger = open_ledger()
    with ledger.transaction() as transaction:
        assert not transaction.update.is_rewound
        transaction.write(aggregates("lost"))

    run_sql(database_url, f"UPDATE scheduler_head SET {change}", "DELETE FROM scheduler_records")

    with ledger.transaction() as transaction:
        assert transaction.update == Update(is_complete=True, is_rewound=True)
    with ledger.transaction() as transaction:
        assert not transaction.update.is_rewound


DAMAGE = ["kind = 'unknown'", "body = '{'", """body = '{"id": "bad", "hosts": 7}'"""]


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_unreadable_record_stops_workers_until_it_is_discarded(
    open_ledger, database_url, tmp_path, damage
):
    running = open_ledger()
    transact(running, aggregates("good"))
    transact(open_ledger(), aggregates("bad"))
    run_sql(database_url, f"UPDATE scheduler_records SET {damage} WHERE length(id) = 3")
    config = write_config(tmp_path / "db.conf", {"ledger": {"connection": database_url}})
    sync = "--config-file", config, "db", "sync"

    for ledger, use in itertools.product([running, open_ledger()], [Ledger.read, transact] * 2):
        with pytest.raises(UnreadableRecord, match=r"record 'bad' cannot be read.*db sync"):
            use(ledger)
    shown = manage(*sync)
    assert shown.status == 1
    assert "record 'bad'" in shown.out
    assert "--discard-unreadable" in shown.out

    discarded = manage(*sync, "--discard-unreadable")

    assert (discarded.status, discarded.out.count("Discarded")) == (0, 1)
    assert not any(transact(running).changes.values())
    assert transact(open_ledger()).changes == aggregates("good")
    assert manage(*sync).status == 0


def test_db_sync_leaves_a_new_ledger_free_for_a_shadow(database_url, tmp_path):
    config = write_config(tmp_path / "db.conf", {"ledger": {"connection": database_url}})

    assert manage("--config-file", config, "db", "sync", "--discard-unreadable").status == 0

    with contextlib.closing(Ledger(database_url, is_shadow=True)) as shadow:
        assert transact(shadow) == Update(is_complete=True)


@pytest.mark.parametrize("fields", [{"name": 7}, {"as_of": None}, {"metadata": {"k": object()}}])
def test_a_record_that_could_not_be_read_back_is_not_written(fields):
    ledger = Ledger("sqlite://")
    ledger.migrate()

    with pytest.raises(LedgerUnavailable, match="aggregate record 'bad' is not valid"):
        transact(ledger, aggregates("good") | aggregates("bad", **fields))

    assert transact(ledger) == Update(is_complete=True)


def test_migrating_again_keeps_the_records(open_ledger):
    ledger = open_ledger()
    transact(ledger, aggregates("kept"))

    open_ledger().migrate()

    assert transact(open_ledger()).changes == aggregates("kept")


def test_a_database_without_tables_says_what_to_run(database_url):
    with pytest.raises(LedgerUnavailable, match=r"no tables yet.*db sync"):
        transact(Ledger(database_url))


def test_a_schema_of_another_release_is_refused(open_ledger, database_url):
    run_sql(database_url, "UPDATE scheduler_version SET version_num = '9999'")

    for use in transact, Ledger.migrate:
        with pytest.raises(LedgerUnavailable, match="has schema 9999"):
            use(open_ledger())


def test_the_wait_for_another_workers_transaction_ends(open_ledger):
    with open_ledger().transaction(), pytest.raises(LedgerConflict, match="busy"):
        transact(open_ledger(timeout=0.2))


@on_servers
def test_a_frozen_worker_loses_its_transaction(open_ledger):
    frozen, other = open_ledger(timeout=1), open_ledger()

    with pytest.raises(LedgerUnavailable), frozen.transaction() as transaction:
        transaction.write(aggregates("late"))
        transact(other, aggregates("meanwhile"))

    assert transact(frozen).changes == aggregates("meanwhile")


@pytest.mark.parametrize("kind", ["postgresql", "mariadb"])
def test_records_outlive_a_killed_server_and_the_ledger_recovers_alone(kind, request):
    server = request.getfixturevalue(kind)
    with contextlib.closing(Ledger(server.create_database())) as ledger:
        ledger.migrate()
        transact(ledger, aggregates("kept"))

        server.kill()
        with pytest.raises(LedgerConflict):
            transact(ledger)
        with pytest.raises(LedgerUnavailable) as failure:
            transact(ledger)
        server.start()

        assert type(failure.value) is LedgerUnavailable
        update = wait_until(lambda: transact(ledger), ignore=LedgerUnavailable)
        assert update == Update(aggregates("kept"), is_complete=True)


HALTED = (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("kind", ["postgresql", "mariadb"])
def test_a_frozen_server_does_not_hang_a_transaction(kind, request):
    server = request.getfixturevalue(kind)
    url = server.create_database()
    Ledger(url).migrate()
    with contextlib.closing(Ledger(url, timeout=1)) as ledger, contextlib.ExitStack() as thaw:
        wait_until(lambda: transact(ledger), ignore=LedgerUnavailable)
        for process in [psutil.Process(server.pid), *psutil.Process(server.pid).children()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
                thaw.callback(process.resume)
                # The signal takes a moment, in which another thread of the server could answer.
                wait_until(lambda process=process: process.status() in HALTED, "the freeze")

        with pytest.raises(LedgerUnavailable):
            transact(ledger)

        thaw.close()
        wait_until(lambda: transact(ledger), ignore=LedgerUnavailable)


def test_processes_may_create_one_sqlite_file_together_and_be_killed(tmp_path):
    url = f"sqlite:///{tmp_path / 'new' / 'ledger.sqlite'}"
    program = f"""
import os, signal, sys
from scheduler_worker.storage.ledger import Ledger
from scheduler_worker.model.records import Aggregate
ledger = Ledger({url!r}, timeout=60)
ledger.migrate()
with ledger.transaction() as transaction:
    transaction.write({{(Aggregate, sys.argv[1]): Aggregate(sys.argv[1])}})
with ledger.transaction() as transaction:
    os.kill(os.getpid(), signal.SIGKILL)
"""
    children = [subprocess.Popen([sys.executable, "-c", program, name]) for name in "abc"]

    assert [child.wait() for child in children] == [-signal.SIGKILL] * 3
    assert transact(Ledger(url)).changes == aggregates(*"abc")


def test_a_ledger_in_memory_serves_any_thread():
    ledger = Ledger("sqlite://")
    ledger.migrate()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(transact, ledger, aggregates("a")).result().is_complete
    assert transact(ledger) == Update()


@on_servers
def test_a_caller_learns_nothing_of_an_unreachable_database(database_url):
    url = sqlalchemy.make_url(database_url).set(port=free_port(), password="hunter2")

    with pytest.raises(LedgerUnavailable) as failure:
        transact(Ledger(url.render_as_string(hide_password=False)))

    assert str(failure.value) == "The ledger is unavailable."
    assert LOOPBACK in failure.value.detail
    assert "hunter2" not in failure.value.detail


@pytest.mark.parametrize(
    ("url", "fault"),
    [
        ("hunter2", "is not a URL"),
        ("oracle://u:hunter2@db/x", "is not a URL"),
        ("mysql://u:hunter2@db:x/y", "is not a URL"),
        ("postgresql://u:my@hunter2@db/x", "has an @ in its password"),
        ("mysql://u:my@hunter2/2@db/x", "has an @ in its password"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url, fault):
    with pytest.raises(ConfigError, match=rf"\[ledger\] connection {fault}") as failure:
        Ledger(url)
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize("shadow_is_first", [True, False])
def test_a_shadow_gives_way_to_a_worker_that_serves(database_url, shadow_is_first):
    serving, shadow = Ledger(database_url), Ledger(database_url, is_shadow=True)
    with contextlib.closing(serving), contextlib.closing(shadow):
        serving.migrate()
        if shadow_is_first:
            with shadow.transaction():
                pass
        serving.read()
        with pytest.raises(LedgerInService), shadow.transaction():
            pass
        with serving.transaction():
            pass
