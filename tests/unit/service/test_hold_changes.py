"""`hold set` extends, grows or shrinks a hold: wholly or not at all."""

import pytest
import sqlalchemy

from scheduler_worker.model.errors import InvalidRequest, NoValidHost, SchedulerUnavailable
from tests.support.builders import group
from tests.support.holds import Site, hint, host, member, rule


def counts(shown):
    return shown["free"], shown["taken"], shown["short"]


def test_a_hold_grows_shrinks_and_is_extended_for_every_worker(tmp_path):
    url = f"sqlite:///{tmp_path}/ledger"
    site = Site(host("a"), ledger_url=url)
    other, start = Site(host("a"), clock=site.clock, ledger_url=url), site.clock()
    site.holds.create("h", member(count=2), until=start + 10)
    site.select(**hint("h"))

    assert counts(site.holds.set("h", count=4, until=start + 100)) == (3, 1, 0)
    assert other.room() == 0
    assert counts(other.holds.set("h", count=1)) == (0, 1, 0)
    assert site.room() == 3

    site.wait(50)
    assert site.holds.names() == ["h"]
    site.wait(51)
    assert site.holds.names() == []


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"count": 5}, NoValidHost, "MEMORY_MB"),
        ({"count": 1}, InvalidRequest, "2 slots that are taken"),
        ({"count": 0}, InvalidRequest, "count"),
        ({"count": 4, "until": 1}, InvalidRequest, "in the past"),
    ],
)
def test_a_change_that_cannot_be_made_whole_changes_nothing(changes, error, words):
    site = Site(host("a"))
    site.holds.create("h", member(count=3))
    site.select(count=2, **hint("h"))
    before = site.holds.show("h")
    with pytest.raises(error, match=words):
        site.holds.set("h", **{"until": site.clock() + 9} | changes)
    assert (site.holds.show("h"), site.room()) == (before, 1)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("is_stored", [False, True], ids=["lost", "stored after all"])
def test_a_change_whose_commit_fails_is_taken_back(tmp_path, monkeypatch, is_stored, count):
    site = Site(host("a"), ledger_url=f"sqlite:///{tmp_path}/ledger")
    site.holds.create("h", member(count=2))
    commit = sqlalchemy.Connection.commit

    def fail(connection):
        if is_stored:
            commit(connection)
        raise sqlalchemy.exc.OperationalError("COMMIT", None, OSError("connection lost"))

    with monkeypatch.context() as patch, pytest.raises(SchedulerUnavailable):
        patch.setattr(sqlalchemy.Connection, "commit", fail)
        site.holds.set("h", count=count)
    assert (site.holds.hosts("h"), site.room()) == (["a", "a"], 2)


def test_a_hold_gives_up_its_short_slots_first():
    site = Site(host("a", gigabytes=1), host("b", gigabytes=1))
    site.holds.create("h", member(count=2))
    site.report(host("a", enabled=False))
    assert counts(site.holds.set("h", count=1)) == (1, 0, 0)


def test_new_slots_keep_the_holds_policy_and_take_no_slot_of_an_open_hold():
    site = Site(host("a"), host("b"), host("c"))
    site.holds.create("open", member(count=3), project_id="project", open=True)
    site.holds.create("h", member(instance_group=group("anti-affinity")), project_id="project")
    _, taken_host = site.build(**hint("h"))

    site.holds.set("h", count=3)

    assert sorted([taken_host, *site.holds.hosts("h")]) == ["a", "b", "c"]
    assert site.holds.show("open")["free"] == 3
    with pytest.raises(NoValidHost):
        site.holds.set("h", count=4)


def test_a_stack_can_be_extended_but_not_resized():
    site = Site(host("a"))
    site.holds.create("h", member(), rules=[rule("affinity", "vm")], until=site.clock() + 9)
    with pytest.raises(InvalidRequest, match="is a stack"):
        site.holds.set("h", count=2)
    assert site.holds.set("h", until=2_000_000_000)["until"] == "2033-05-18T03:33:20+00:00"
