"""What one project's large or many requests cost the history, the ledger and the log."""

import contextlib
import logging
import sqlite3

import pytest
from prometheus_client import CollectorRegistry

from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.service.history.recorder import History
from scheduler_worker.service.observers import Observers
from scheduler_worker.service.select import Selector
from scheduler_worker.service.shadow.call import Call
from scheduler_worker.service.shadow.differences import Difference
from scheduler_worker.service.shadow.tally import ShadowApi, Tally
from scheduler_worker.storage.history.archive import Archive, Limits, Query
from scheduler_worker.storage.history.backlog import Backlog
from scheduler_worker.storage.history.retention import Retention
from scheduler_worker.storage.ledger import LedgerUnavailable
from scheduler_worker.storage.ledger.schema import encode_body
from tests.support.builders import Cloud, report
from tests.support.history import as_an_earlier_release_made_it, noise, row, size_of_history
from tests.support.manage import manage
from tests.support.processes import write_config
from tests.support.waiting import wait_until

MB = 1 << 20
LIMIT = 32 * MB
LARGE = {"hint": noise(900_000)}


@pytest.fixture
def open_archive(tmp_path):
    with contextlib.ExitStack() as stack:

        def make(url=f"sqlite:///{tmp_path}/ledger.sqlite", max_bytes=LIMIT):
            archive = Archive(url, timeout=60, limits=Limits(max_bytes))
            stack.enter_context(contextlib.closing(archive))
            archive.migrate()
            return archive

        yield make


def enforce(archive, **limits):
    archive.reconfigure(Limits(archive.limits.max_bytes, **limits))
    for _ in Retention(archive).steps():
        pass


def names(archive, project=None):
    return [entry.request_id for _, entry in archive.page(Query(project=project))]


def size_on_disk(request, url, directory):
    """Of the history's tables, with their indexes and their gaps."""
    if url.startswith("sqlite"):
        return size_of_history(directory)
    name = url.rpartition("/")[2]
    if url.startswith("mysql"):
        files = request.getfixturevalue("mariadb").directory.glob(f"data/{name}/*decision*.ibd")
        return sum(path.stat().st_size for path in files)
    server = request.getfixturevalue("postgresql")
    return server.execute(f"SELECT pg_database_size('{name}') - pg_database_size('template0')")[0][
        0
    ]


@pytest.mark.long
def test_on_each_database_a_flood_stays_within_the_size_and_pushes_out_only_itself(
    request, database_url, tmp_path
):
    cloud = Cloud(config={"ledger": {"connection": database_url}, "history": {"max_size_mb": 32}})
    history, peak = History(cloud.conf, CollectorRegistry(), cloud.scheduler), 0
    selector = Selector(
        cloud.scheduler, cloud.selector.holds, Observers(cloud.selector.observers.journal, history)
    )

    def send(name, project_id, **fields):
        with pytest.raises(NoValidHost):
            selector.select(cloud.request(uuids=[name], project_id=project_id, **fields))
        cloud.clock.now += 1
        wait_until(lambda: history.keep_up() or history.about(name))
        if database_url.startswith("mysql"):
            # InnoDB frees the pages of deleted rows in the background, and lags on a busy machine.
            request.getfixturevalue("mariadb").execute("SET GLOBAL innodb_max_purge_lag_wait = 0")

    with contextlib.closing(history):
        history.archive.migrate()
        send("innocent", "shop")
        for number in range(
            50
        ):  # Even compressed, they come to over one and a half times the size.
            send(f"flood-{number}", "flood", scheduler_hints={"query": LARGE["hint"] * 2})
            peak = max(peak, size_on_disk(request, database_url, tmp_path))

        assert LIMIT / 3 < peak <= LIMIT
        assert history.about("innocent")
        assert not history.about("flood-0")


@pytest.mark.parametrize("database_url", ["postgresql", "mariadb"], indirect=True)
def test_db_sync_gives_a_servers_unused_space_back(request, database_url, open_archive, tmp_path):
    archive = open_archive(database_url)
    for number in range(40):
        archive.add([row("shop", f"req-{number}", LARGE)])
    enforce(archive, max_decisions=1)
    before = size_on_disk(request, database_url, tmp_path)
    config = write_config(tmp_path / "db.conf", {"ledger": {"connection": database_url}})

    assert manage("--config-file", config, "db", "sync", "--compact").status == 0

    assert size_on_disk(request, database_url, tmp_path) < before / 3
    assert names(archive) == ["req-39"]


def test_too_many_decisions_cost_the_projects_that_have_the_most(open_archive, monkeypatch):
    monkeypatch.setattr("scheduler_worker.storage.history.archive.PAGE_SIZE", 25)
    archive = open_archive()
    for project, count in ("small", 2), ("medium", 12), ("large", 40):
        archive.add([row(project, f"{project}-{number}") for number in range(count)])

    enforce(archive, max_decisions=20)

    assert names(archive, "small") == ["small-0", "small-1"]
    assert names(archive, "medium") == [f"medium-{number}" for number in range(3, 12)]
    assert names(archive, "large") == [f"large-{number}" for number in range(31, 40)]


def test_more_projects_than_decisions_keep_the_latest(open_archive):
    archive = open_archive()
    archive.add([row(name, name) for name in "abcde"])
    enforce(archive, max_decisions=2)
    assert names(archive) == ["d", "e"]


@pytest.mark.parametrize("head_start", range(7))
def test_two_workers_that_trim_together_drop_no_more_than_one(
    open_archive, monkeypatch, head_start
):
    monkeypatch.setattr("scheduler_worker.storage.history.archive.PAGE_SIZE", 10)
    archive = open_archive()
    archive.add([row("shop", str(number)) for number in range(40)])
    other_worker = open_archive()
    other_worker.reconfigure(Limits(LIMIT, max_decisions=10))
    steps = Retention(other_worker).steps()
    for _ in range(head_start):
        next(steps)

    enforce(archive, max_decisions=10)
    for _ in steps:
        pass

    assert names(archive) == list(map(str, range(30, 40)))


def test_a_file_shrinks_when_its_decisions_go(open_archive, tmp_path):
    archive = open_archive()
    archive.add([row("shop", f"req-{number}", LARGE) for number in range(10)])
    enforce(archive, keep_seconds=1)
    assert size_of_history(tmp_path) < MB / 4


def test_an_earlier_releases_file_is_whole_within_the_size_and_shrinks_beyond_it(
    open_archive, tmp_path
):
    rows = [row("shop", "innocent"), *(row("flood", str(n), LARGE) for n in range(50))]
    as_an_earlier_release_made_it(tmp_path / "ledger.sqlite", rows)
    other_worker = open_archive(max_bytes=2 * LIMIT)
    enforce(other_worker)
    assert other_worker.count() == len(rows)

    enforce(open_archive())

    assert size_of_history(tmp_path) < LIMIT * 0.55
    assert other_worker.about("innocent") and other_worker.about("49")
    assert not other_worker.about("0")
    other_worker.add([row("shop", "later")])
    assert open_archive().about("later")


def test_a_long_reader_cannot_make_the_files_outgrow_the_size(open_archive, tmp_path):
    archive = open_archive()
    archive.add([row("shop", "first")])
    with contextlib.closing(sqlite3.connect(tmp_path / "ledger-history.sqlite")) as backup:
        backup.executescript("BEGIN; SELECT * FROM scheduler_decisions")
        for number in range(80):
            with contextlib.suppress(LedgerUnavailable):
                archive.add([row("flood", str(number), LARGE)])
                enforce(archive)
        assert LIMIT / 2 < size_of_history(tmp_path) <= LIMIT

    enforce(archive)
    archive.add([row("shop", "later")])
    assert size_of_history(tmp_path) < LIMIT * 0.6


def test_a_flood_is_listed_in_pages_that_fit_in_memory(open_archive):
    archive = open_archive()
    archive.add([row("flood", str(number), {"hint": "x" * 4_000_000}) for number in range(6)])
    *first, (last_id, last) = archive.page(Query())
    rest = archive.page(Query(marker=(last.time, last_id)))
    assert (len(first) + 1, len(rest)) == (4, 2)


def test_a_flood_that_waits_to_be_stored_leaves_room_for_others_and_lets_them_go_first():
    backlog, large, small = Backlog(), row("flood", "large", LARGE), row("shop", "small")
    assert not all(backlog.add(large) for _ in range(100))
    assert backlog.add(small)
    assert backlog.take(large.size) == [small]


def test_a_shadows_verdicts_stay_within_the_size(open_archive, database_url):
    archive = open_archive(database_url)
    tally, request = Tally(archive, CollectorRegistry()), Cloud().request()
    for number in range(40):
        tally.open(call := Call(request, 4e9, 4e9 + number))
        tally.close(call, "different", [Difference(str(number), "a", "b", "x" * 100_000)])

    kept = ShadowApi(archive).shadow_report({})["differences"]
    assert 1 < len(kept) < 25
    assert kept[-1]["instance"] == "39"


def test_a_claim_does_not_grow_with_the_hosts_that_its_request_ignores():
    cloud = Cloud(report("a"))
    cloud.select(ignore_hosts=[f"host-{number}" for number in range(10_000)])
    (claim,) = cloud.cache.claims
    assert len(encode_body(claim)) < 1000


@pytest.fixture
def journal():
    cloud = Cloud()
    journal = cloud.selector.observers.journal

    def refuse(**fields):
        with pytest.raises(NoValidHost):
            cloud.selector.select(cloud.request(**fields))

    return journal, refuse


@pytest.mark.parametrize(
    ("project", "who"), [("flood", "Project flood is"), (None, "Requests with no project are")]
)
def test_one_projects_refusals_do_not_fill_the_log(journal, caplog, project, who):
    _, refuse = journal
    caplog.set_level(logging.INFO)
    for _ in range(200):
        refuse(project_id=project, uuids=[str(number) * 250 for number in range(5)])
    refuse(project_id="shop")

    assert len(caplog.text) < 150_000
    assert f"{who} refused too often" in caplog.text
    assert "of project shop" in caplog.text


def test_large_refusals_do_not_fill_the_workers_memory(journal):
    journal, refuse = journal
    for number in range(12):
        refuse(uuids=[str(number)], scheduler_hints={"x": "y" * 4_000_000})
    assert journal.refused_request("11")
    assert not journal.refused_request("0")
