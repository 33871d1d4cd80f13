"""Workers on one topic with different ledgers never both take calls."""

import contextlib
import http.client
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from scheduler_worker.client import NoValidHost, SchedulerUnavailable
from scheduler_worker.cmd.worker import admission
from tests.support.builders import report
from tests.support.manage import manage
from tests.support.rabbitmq import QUEUE_TYPES
from tests.support.servers import LOOPBACK, free_port
from tests.support.site import SMALL, status
from tests.support.waiting import DEADLINE, wait_until


@pytest.fixture
def on_ledger(site, tmp_path):
    """Starts a worker on the SQLite ledger in the directory of that name."""
    return lambda name, **more: site.worker(DEFAULT={"state_path": tmp_path / name}, **more)


@pytest.fixture
def impatient(monkeypatch):
    """A worker that stands by takes over as soon as it can."""
    monkeypatch.setattr(admission, "GRACE_SECONDS", 0)


@pytest.fixture
def patient(monkeypatch):
    """However slow the machine, a worker that stands by waits for the others to come back."""
    monkeypatch.setattr(admission, "GRACE_SECONDS", DEADLINE)


def stands_by(worker):
    return not worker.takes_calls and any("Standing by" in each for each in worker.problems())


def readers_of_calls(site):
    return site.channel().queue_declare("scheduler", passive=True).consumer_count


def copy_ledger(source, target):
    target.mkdir(exist_ok=True)
    with (
        contextlib.closing(sqlite3.connect(source / "ledger.sqlite")) as original,
        contextlib.closing(sqlite3.connect(target / "ledger.sqlite")) as copy,
    ):
        original.backup(copy)


def test_a_worker_on_another_ledger_stands_by_says_why_and_books_nothing(
    on_ledger, site, caplog, impatient
):
    site.hosts(report("a", memory_mb=1024))
    first, port = on_ledger("one"), free_port()
    later = on_ledger("two", prometheus={"listen": f"{LOOPBACK}:{port}"})
    client = site.client()
    wait_until(lambda: status(first)["hosts"])

    client.select(**SMALL)
    for _ in range(4):
        with pytest.raises(NoValidHost):
            client.select(**SMALL)

    wait_until(lambda: later.is_alive)
    (why,) = later.problems()
    assert why.startswith(f"Standing by: worker {first.name!r} takes the calls, on another ledger")
    assert (readers_of_calls(site), first.problems()) == (1, [])
    wait_until(lambda: why in caplog.messages)
    with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port)) as monitor:
        monitor.request("GET", "/healthz")
        health = monitor.getresponse()
        assert (health.status, health.read().decode()) == (503, f"{why}\n")
    wait_until(lambda: any(why in peer.problems for peer in first.peers()))
    shown = manage("--config-file", *site.conf().config_file, "status", "-f", "json")
    assert (shown.status, why in shown.out) == (1, True)

    first.stop()
    wait_until(lambda: later.takes_calls and not later.problems())
    assert client.status()["name"] == later.name


@pytest.mark.on_each_rabbitmq
@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_of_workers_that_start_together_only_those_of_one_ledger_take_calls(
    on_ledger, site, queue_type
):
    site.options["oslo_messaging_rabbit"] |= QUEUE_TYPES[queue_type]
    workers = [on_ledger(name, wait=False) for name in ("one", "two", "one", "two")]

    def serving():
        ledgers = {each.describe().ledger_id for each in workers if each.takes_calls}
        assert len(ledgers) <= 1
        return sum(each.takes_calls for each in workers), sum(map(stands_by, workers))

    wait_until(lambda: serving() == (2, 2))
    assert readers_of_calls(site) == 2


def test_a_worker_on_a_restored_copy_of_the_ledger_stands_by(
    on_ledger, site, tmp_path, monkeypatch
):
    monkeypatch.setattr(admission, "PROOF_SECONDS", 2.5)
    first = on_ledger("one")
    copy_ledger(tmp_path / "one", tmp_path / "copy")

    later = on_ledger("copy")

    assert later.describe().ledger_id == first.describe().ledger_id
    assert any("a copy" in each for each in later.problems())
    assert (later.takes_calls, readers_of_calls(site)) == (False, 1)


def test_workers_go_on_when_the_ledger_that_they_share_is_replaced(on_ledger, tmp_path, patient):
    sharing, stranger = [on_ledger("one"), on_ledger("one")], on_ledger("two")

    with contextlib.closing(sqlite3.connect(tmp_path / "one/ledger.sqlite")) as ledger, ledger:
        ledger.execute("UPDATE scheduler_head SET ledger_id = 'another'")

    def has_settled(worker):
        return worker.describe().ledger_id == "another" and worker.takes_calls

    wait_until(lambda: all(has_settled(each) and not each.problems() for each in sharing))
    assert stands_by(stranger)


def test_a_worker_whose_ledger_alone_is_replaced_stops_taking_calls(on_ledger, site, tmp_path):
    staying = on_ledger("one")
    (tmp_path / "link").symlink_to("one")
    straying = on_ledger("link")
    wait_until(lambda: straying.takes_calls)
    on_ledger("two").stop()

    (tmp_path / "new link").symlink_to("two")
    (tmp_path / "new link").replace(tmp_path / "link")

    wait_until(lambda: stands_by(straying) and readers_of_calls(site) == 1)
    assert straying.is_alive
    assert wait_until(site.client().status)["name"] == staying.name


def test_after_a_broker_restart_the_same_ledger_serves(on_ledger, site, rabbitmq, patient):
    # A virtual host that was only just made might not survive the kill.
    site.options["DEFAULT"]["transport_url"] = rabbitmq.url
    first, later = on_ledger("one"), on_ledger("two")

    rabbitmq.kill()
    wait_until(lambda: not first.takes_calls)
    meanwhile = on_ledger("three", wait=False)
    rabbitmq.start()

    def has_settled():
        assert not (later.takes_calls or meanwhile.takes_calls)
        return first.takes_calls and stands_by(later) and stands_by(meanwhile)

    wait_until(has_settled)


def test_a_worker_takes_over_from_a_killed_one_whatever_its_clock(
    on_ledger, start_worker, impatient, monkeypatch
):
    first, true_time = start_worker(), time.time
    monkeypatch.setattr(time, "time", lambda: true_time() - 86400)
    later = on_ledger("two")
    assert stands_by(later)

    first.kill()

    wait_until(lambda: later.takes_calls)


def test_a_frozen_worker_that_lost_its_place_decides_no_call_when_it_wakes(
    on_ledger, site, start_worker, rabbitmq, impatient
):
    site.hosts(report("a"))
    frozen, client = start_worker(), site.client()
    wait_until(lambda: client.status()["hosts"])
    later = on_ledger("two")
    frozen.send_signal(signal.SIGSTOP)
    frozen_at = time.monotonic()

    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(client.select, **SMALL)
        # The broker would find it dead by its missing heartbeats, but only much later.
        wait_until(lambda: time.monotonic() > frozen_at + admission.TRUST_SECONDS)
        site.channel().queue_delete("scheduler-admitted")
        wait_until(lambda: later.takes_calls)
        frozen.send_signal(signal.SIGCONT)
        with pytest.raises(SchedulerUnavailable, match="standing by"):
            call.result()

    frozen.wait_for_log(f"Standing by: worker {later.name!r}")
    wait_until(lambda: readers_of_calls(site) == 1)


def test_a_shadow_stands_by_for_another_shadow_and_for_no_worker_that_serves(on_ledger, impatient):
    as_shadow = {"scheduler": {"shadow": True}}
    shadow, serving = on_ledger("one", **as_shadow), on_ledger("two")
    later = on_ledger("three", **as_shadow)
    assert (shadow.takes_calls, serving.takes_calls, stands_by(later)) == (True, True, True)

    shadow.stop()

    wait_until(lambda: later.takes_calls and not later.problems())
