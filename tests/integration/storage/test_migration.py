"""Ledgers that earlier releases really wrote are migrated whole, whatever happens meanwhile."""

import contextlib
import functools
import itertools
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from scheduler_worker.cmd.manage.inputs.fleets import read_fleet
from scheduler_worker.model.groups import Group
from scheduler_worker.model.holds import Hold, Slot
from scheduler_worker.model.records import Aggregate, Claim, FleetSize, HostType
from scheduler_worker.storage.history.archive import Archive, Query
from scheduler_worker.storage.ledger import (
    Ledger,
    LedgerInService,
    MigrationUnderWay,
    UnreadableRecord,
)
from scheduler_worker.storage.ledger.migration_lease import LEASE_SECONDS
from tests.support.databases import Galera
from tests.support.dumps import Dump
from tests.support.manage import manage
from tests.support.old_release import FIRST_RELEASE, SECOND_RELEASE, OldRelease
from tests.support.processes import write_config
from tests.support.waiting import DEADLINE, wait_until

on_each_database = pytest.mark.parametrize(
    "database_url", ["sqlite", "postgresql", "mariadb"], indirect=True
)
COUNTS = {
    FIRST_RELEASE: {Claim: 9, Group: 6, Aggregate: 1, HostType: 1},
    SECOND_RELEASE: {Claim: 14, Group: 10, Hold: 3, Slot: 10, Aggregate: 1, HostType: 1},
}


def migrate(url):
    with contextlib.closing(Ledger(url, timeout=DEADLINE)) as ledger:
        ledger.migrate()


def records_in(url, **options):
    with contextlib.closing(Ledger(url, **options)) as ledger:
        return {key: each for key, each in ledger.read().changes.items() if key[0] is not FleetSize}


def run_sql(url, statement):
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        connection.execute(sa.text(statement))


@pytest.fixture
def old_ledger(database_url):
    Dump(SECOND_RELEASE).load_into(database_url)
    return database_url


@pytest.fixture
def expected(tmp_path):
    """The records of `old_ledger` after a migration that nothing disturbed."""
    url = f"sqlite:///{tmp_path}/undisturbed.sqlite"
    Dump(SECOND_RELEASE).load_into(url)
    migrate(url)
    return records_in(url)


@pytest.mark.parametrize("commit", COUNTS)
def test_db_sync_carries_every_record_and_decision_over(commit, database_url, tmp_path):
    dump = Dump(commit)
    dump.load_into(database_url)
    config = write_config(tmp_path / "db.conf", {"ledger": {"connection": database_url}})

    assert manage("--config-file", config, "db", "sync").status == 0

    records = records_in(database_url)
    assert Counter(kind for kind, _ in records) == COUNTS[commit]
    named = {id for each in records.values() for id in getattr(each, "group_ids", ())}
    assert named == {id for kind, id in records if kind is Group}
    exported = read_fleet(str(dump.directory / "host-export.json")).records
    for kind in Group, Hold, Slot, HostType:
        ours = {id: each for (its_kind, id), each in records.items() if its_kind is kind}
        assert ours == {each.id: each for each in exported if type(each) is kind}
    with contextlib.closing(Archive(database_url, DEADLINE)) as archive:
        assert len(archive.page(Query())) == {FIRST_RELEASE: 0, SECOND_RELEASE: 15}[commit]
        if commit == SECOND_RELEASE:
            assert [entry.outcome for entry in archive.about("req-refused")] == ["refused"]


def test_a_galera_node_is_migrated_too(expected):
    with Galera() as node:
        url = node.create_database()
        Dump(SECOND_RELEASE).load_into(url)

        migrate(url)

        assert records_in(url) == expected


# This program forks a migration for each line of its input, so that it imports only once. It kills
# each just before the change with the given number, and prints the exit status.
KILLER = """
import itertools, os, signal, sys
import sqlalchemy as sa
from scheduler_worker.storage.history.archive import Archive
from scheduler_worker.storage.ledger import Ledger

def count_down(connection, cursor, statement, *more):
    if statement.split()[0] in ("ALTER", "CREATE", "DROP", "INSERT", "UPDATE", "DELETE"):
        if next(changes) == int(fatal):
            os.kill(os.getpid(), signal.SIGKILL)

for line in sys.stdin:
    (fatal, url), changes = line.split(), itertools.count()
    if not os.fork():
        sa.event.listen(sa.Engine, "before_cursor_execute", count_down)
        Ledger(url, timeout=60).migrate()
        Archive(url, timeout=60).migrate()
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@contextlib.contextmanager
def conversation(*command, **options):
    """Gives a function that sends the program a line, and returns the line that it answers."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", *command], **pipes, **options) as child:

        def ask(*words):
            print(*words, file=child.stdin, flush=True)
            return child.stdout.readline().strip()

        yield ask


@pytest.mark.parametrize("kind", ["sqlite", "postgresql", "mariadb"])
def test_a_migration_that_is_killed_at_any_step_can_be_run_again(kind, request, tmp_path, expected):
    with conversation(KILLER) as migrate_until:
        for step in itertools.count():
            if kind == "sqlite":
                url = f"sqlite:///{tmp_path}/{step}.sqlite"
            else:
                url = request.getfixturevalue(kind).create_database()
            Dump(SECOND_RELEASE).load_into(url)

            status = int(migrate_until(step, url))
            migrate(url)

            assert records_in(url) == expected, f"killed at step {step}"
            if status != -signal.SIGKILL:
                break
    assert status == 0
    assert step >= 10


def tables_in(url):
    """Their columns and indexes, and how many rows each has."""
    metadata = sa.MetaData()
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        metadata.reflect(connection)
        return {
            name: (
                table.c.keys(),
                {index.name for index in table.indexes},
                connection.scalar(sa.select(sa.func.count()).select_from(table)),
            )
            for name, table in metadata.tables.items()
        }


@pytest.mark.long
def test_the_first_migration_can_be_run_again_after_a_kill_at_any_step(mariadb):
    """Only MariaDB keeps what a killed transaction has created."""
    with conversation(KILLER) as migrate_until:
        migrate_until(-1, undisturbed := mariadb.create_database())
        for step in itertools.count():
            status = int(migrate_until(step, url := mariadb.create_database()))

            assert migrate_until(-1, url) == "0", f"killed at step {step}"
            assert tables_in(url) == tables_in(undisturbed), f"killed at step {step}"
            if status != -signal.SIGKILL:
                break
    assert step >= 20


@pytest.mark.long
def test_migrations_on_different_nodes_of_galera_take_turns():
    with Galera() as first, Galera(peer=first) as second, contextlib.ExitStack() as stack:
        others = [stack.enter_context(conversation(KILLER)) for _ in range(4)]
        migrate_until, undisturbed = others[0], first.create_database()
        migrate_until(-1, undisturbed)
        for name in "one", "two", "three":
            urls = [first.create_database(name), second.url(name)] * 2
            wait_until(lambda urls=urls: tables_in(urls[1]) == {}, ignore=sa.exc.DBAPIError)
            with ThreadPoolExecutor(4) as threads:
                assert list(threads.map(lambda ask, url: ask(-1, url), others, urls)) == ["0"] * 4
            wait_until(lambda urls=urls: tables_in(urls[0]) == tables_in(undisturbed))

        # The lease of a process that was killed keeps others out only until it has run out.
        url = first.create_database()
        assert int(migrate_until(5, url)) == -signal.SIGKILL
        with pytest.raises(MigrationUnderWay), contextlib.closing(Ledger(url, 3)) as ledger:
            ledger.migrate()
        run_sql(
            url, f"UPDATE scheduler_migration_lease SET renewed_at = renewed_at - {LEASE_SECONDS}"
        )
        assert migrate_until(-1, url) == "0" and tables_in(url) == tables_in(undisturbed)


def test_a_migration_goes_on_waiting_when_another_node_renews_the_lease():
    """The renewal arrives just after the lease was refused, and aborts any open transaction."""
    with Galera() as first, Galera(peer=first) as second:
        here, there = first.create_database("one"), second.url("one")
        with contextlib.closing(Ledger(here)) as ledger:
            ledger.migrate()
        lease = "scheduler_migration_lease"
        run_sql(here, f"INSERT INTO {lease} VALUES (1, 'another', UNIX_TIMESTAMP())")
        renewals = []

        def replicate():
            wait_until(lambda: second.status("last_committed") == first.status("last_committed"))

        def renew(context):
            if isinstance(context.sqlalchemy_exception, sa.exc.IntegrityError):
                renewals.append(context.statement)
                run_sql(here, f"UPDATE {lease} SET renewed_at = renewed_at + 1")
                replicate()

        replicate()
        with contextlib.closing(Ledger(there, 3)) as ledger, pytest.raises(MigrationUnderWay):
            sa.event.listen(ledger._database.engine, "handle_error", renew)
            ledger.migrate()
        assert renewals


# The ledger of the last release, driven line by line.
OLD_WORKER = """
import sys
from scheduler_worker.ledger import Ledger, LedgerUnavailable
from scheduler_worker.model.records import Aggregate

ledger = Ledger(sys.argv[1], timeout=60)
for line in sys.stdin:
    order, name = line.split()
    try:
        if order == "restart":
            ledger = Ledger(sys.argv[1], timeout=60)
            ledger.migrate()
        with ledger.turn() as turn:
            turn.write({(Aggregate, name): Aggregate(name)})
            if order == "begin":
                print("begun", flush=True)
                sys.stdin.readline()
        print("stored", flush=True)
    except LedgerUnavailable as error:
        print("refused:", error, flush=True)
"""


@pytest.fixture(scope="module")
def last_release(tmp_path_factory):
    return OldRelease(SECOND_RELEASE, tmp_path_factory.mktemp("release"))


@pytest.fixture
def start_old_worker(old_ledger, last_release):
    with contextlib.ExitStack() as stack:
        worker = functools.partial(conversation, OLD_WORKER, old_ledger, cwd=last_release.directory)
        yield lambda: stack.enter_context(worker())


@contextlib.contextmanager
def before_each_statement(listener):
    def tell(connection, cursor, statement, *more):
        listener(statement.strip())

    sa.event.listen(sa.Engine, "before_cursor_execute", tell)
    try:
        yield
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", tell)


@on_each_database
def test_an_old_workers_last_write_is_kept_and_it_writes_no_more(
    old_ledger, start_old_worker, expected
):
    old_worker, statements = start_old_worker(), []
    assert old_worker("begin", "last") == "begun"

    with before_each_statement(statements.append), ThreadPoolExecutor(1) as thread:
        migration = thread.submit(migrate, old_ledger)
        # These are the statements at which the migration waits for the old worker's lock.
        locking = "BEGIN IMMEDIATE", "ALTER TABLE"
        wait_until(lambda: any(each.startswith(locking) for each in statements[:]))
        assert old_worker("commit") == "stored"
        migration.result()

    assert old_worker("write", "late").startswith("refused")
    assert "has schema 0002" in old_worker("write", "later")
    assert "has schema 0002" in old_worker("restart", "latest")
    assert records_in(old_ledger) == expected | {(Aggregate, "last"): Aggregate("last")}


@pytest.mark.parametrize("database_url", ["mariadb"], indirect=True)
def test_an_old_worker_cannot_write_between_the_steps(old_ledger, start_old_worker, expected):
    """Only MariaDB holds no lock from one step to the next."""
    old_worker, answers = start_old_worker(), []

    def interfere(statement):
        if statement.startswith(("ALTER", "CREATE")):
            answers.append(old_worker("write", len(answers)).split(":")[0])

    with before_each_statement(interfere):
        migrate(old_ledger)

    assert answers == ["stored", *["refused"] * 4]
    assert records_in(old_ledger) == expected | {(Aggregate, "0"): Aggregate("0")}


@on_each_database
def test_several_processes_may_migrate_at_once(old_ledger, expected):
    with contextlib.ExitStack() as stack:
        others = [stack.enter_context(conversation(KILLER)) for _ in range(3)]
        # A first migration, of a ledger in memory, shows that each has finished its imports.
        assert [ask(-1, "sqlite://") for ask in others] == ["0"] * 3
        with ThreadPoolExecutor(3) as threads:
            assert list(threads.map(lambda ask: ask(-1, old_ledger), others)) == ["0"] * 3

    assert records_in(old_ledger) == expected


@on_each_database
@pytest.mark.parametrize("was_shadow", [True, False])
def test_a_ledger_stays_a_shadows_or_in_service(old_ledger, expected, was_shadow):
    if was_shadow:
        run_sql(old_ledger, "UPDATE scheduler_head SET ledger_id = 'shadow-1'")

    migrate(old_ledger)

    with contextlib.nullcontext() if was_shadow else pytest.raises(LedgerInService):
        assert records_in(old_ledger, is_shadow=True) == expected


@on_each_database
def test_a_damaged_old_record_is_not_dropped(old_ledger):
    run_sql(old_ledger, "UPDATE scheduler_records SET body = '[]' WHERE kind = 'hold'")

    migrate(old_ledger)

    with pytest.raises(UnreadableRecord, match="unconverted_hold record"):
        records_in(old_ledger)
