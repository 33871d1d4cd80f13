"""A clock that is wrong must not erase the history, and old decisions must still go."""

import contextlib
import time

import pytest

from scheduler_worker.model.clock import DOUBT_SECONDS, Clock
from scheduler_worker.storage.history.archive import Archive, Limits, Query
from scheduler_worker.storage.history.retention import Retention
from tests.support import builders
from tests.support.history import row

DAY = 86_400
on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.fixture
def clock():
    return builders.Clock(time.time())


@pytest.fixture
def start_worker(database_url, clock):
    with contextlib.ExitStack() as stack:

        def start():
            archive = Archive(database_url, 60, Clock(clock, clock.steady))
            stack.enter_context(contextlib.closing(archive)).migrate()
            return archive

        yield start


def decide(archive, name, at):
    archive.add([row("shop", name)._replace(time=at)])


def kept(archive):
    """The decisions that are left after a round of upkeep."""
    archive.reconfigure(Limits(keep_seconds=14 * DAY))
    list(Retention(archive).steps())
    return [entry.request_id for _, entry in archive.page(Query())]


@on_sqlite
def test_a_step_ahead_erases_nothing_until_the_clock_has_kept_to_it(start_worker, clock):
    archive = start_worker()
    decide(archive, "expired", clock() - 15 * DAY)
    decide(archive, "recent", clock() - DAY)

    clock.step(20 * DAY)
    decide(archive, "after", clock())
    assert kept(archive) == ["recent", "after"]

    clock.now += DOUBT_SECONDS
    assert kept(archive) == ["after"]


@on_sqlite
def test_a_worker_that_starts_with_its_clock_ahead_erases_nothing(start_worker, clock):
    decide(start_worker(), "recent", clock() - DAY)
    clock.step(20 * DAY)

    for name in "first start", "second start":
        archive = start_worker()
        decide(archive, name, clock())
        assert kept(archive)[0] == "recent"

    clock.now += DOUBT_SECONDS
    assert kept(archive) == ["first start", "second start"]


@pytest.mark.parametrize("database_url", ["postgresql", "mariadb"], indirect=True)
def test_on_a_server_a_clock_that_stays_ahead_erases_nothing(start_worker, clock):
    archive = start_worker()
    decide(archive, "expired", clock() - 15 * DAY)
    decide(archive, "recent", clock() - DAY)

    clock.now += 20 * DAY

    assert kept(archive) == ["recent"]


@on_sqlite
def test_a_decision_dated_in_the_future_goes_with_those_stored_after_it(start_worker, clock):
    archive = start_worker()
    decide(archive, "misdated", clock() + 3650 * DAY)
    decide(archive, "next", clock())
    assert kept(archive) == ["next", "misdated"]

    clock.now += 15 * DAY
    decide(archive, "latest", clock())

    assert kept(archive) == ["latest"]
