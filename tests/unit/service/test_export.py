"""`host export` and the listings: what they hold, and how much work they take."""

import itertools
import json

import pytest

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.cmd.manage.hosts import export_text
from scheduler_worker.cmd.manage.workers import Workers
from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.service import export as exports
from scheduler_worker.service import listings
from scheduler_worker.service.api.operations import ListingApi
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.service.redaction import Redactor
from scheduler_worker.state.snapshot import Snapshot
from tests.support.builders import Cloud, report
from tests.support.holds import Desk, member


def export(workers):
    return json.loads("".join(export_text(workers)))


def api_of(cloud):
    scheduler, inspector = cloud.scheduler, Inspector(cloud.scheduler)
    return ListingApi(
        listings.Listings(scheduler, inspector), exports.Exports(scheduler, inspector)
    )


class InTurns(Workers):
    """The commands' client, with calls dealt out in turn as a broker deals them."""

    def __init__(self, *clouds, after_each_call=lambda: None):
        self.count = len(clouds)
        self.apis = itertools.cycle(map(api_of, clouds))
        self._after_each_call = after_each_call

    def _call(self, method, arguments, version=None):
        answer = getattr(next(self.apis), method)({}, **arguments)
        self._after_each_call()
        return answer


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(exports, "PAGE_BYTES", 1)


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(None) or function(*given))
    return calls


def test_an_export_is_of_one_worker_at_one_moment(small_pages):
    first = Cloud(report("a"), report("b"), report("c", instances=["moving"]))
    other = Cloud(report("x"), report("y"), report("z"))

    def move_the_instance_to_a_host_that_has_been_sent():
        first.report(report("a", instances=["moving"]), report("c"))

    workers = InTurns(first, other, after_each_call=move_the_instance_to_a_host_that_has_been_sent)
    hosts = export(workers)["hosts"]

    assert [(each["host"], len(each["instances"])) for each in hosts] == [
        ("a", 0),
        ("b", 0),
        ("c", 1),
    ]


def test_an_export_whose_worker_has_gone_fails(small_pages):
    cloud = Cloud(report("a"), report("b"))
    workers = InTurns(cloud)
    parts = workers.export_parts()
    next(parts)

    workers.apis = itertools.repeat(api_of(cloud))

    with pytest.raises(SchedulerUnavailable, match="no longer has it"):
        next(parts)


def test_an_export_has_every_record_even_of_nodes_that_have_not_reported(worker, small_pages):
    first, second = worker(report("a")), worker(report("b"))
    first.aggregate("rack", ["a"])
    Desk(first.scheduler, first.reader).create("sale", member(metadata={"admin_pass": "hunter2"}))
    first.select()
    second.clock.now += second.conf.host_cache.stale_after + 1

    whole = export(InTurns(second))

    assert whole.keys() == {"format", "taken_at", "hosts", *exports.RECORD_KEYS.values()}
    assert (whole["format"], whole["taken_at"]) == (3, second.clock())
    assert [(each["host"], each["outage"]) for each in whole["hosts"]] == [("b", "stale")]
    assert whole["claims"] == plain(list(second.cache.claims)) != []
    assert [each["name"] for each in (*whole["aggregates"], *whole["holds"])] == ["rack", "sale"]
    assert "hunter2" not in str(whole)


def test_an_export_reads_the_cache_once_and_writes_each_host_once(monkeypatch):
    monkeypatch.setattr(exports, "PAGE_BYTES", 5000)
    workers = InTurns(Cloud(*(report(f"h{n}") for n in range(200))))
    snapshots = count_calls(monkeypatch, Snapshot, "of")
    writes = count_calls(monkeypatch, Redactor, "report")

    assert len(export(workers)["hosts"]) == 200
    assert len(snapshots) == 1
    assert len(writes) == 200


@pytest.mark.parametrize(
    ("method", "all_keys"), [("list_hosts", "_node_keys"), ("list_claims", "_open_claim_ids")]
)
def test_a_listing_is_sorted_once_and_the_next_is_up_to_date(monkeypatch, method, all_keys):
    cloud = Cloud(*(report(f"h{n}") for n in range(30)))
    cloud.select(30)
    sorts = count_calls(monkeypatch, listings, all_keys)
    workers = InTurns(cloud)

    assert len(workers._all_pages(method, limit=4)) == 30
    assert len(sorts) == 1

    cloud.report(report("new"))
    cloud.select()
    assert len(workers._all_pages(method, limit=4)) == 31


def test_a_listing_goes_on_past_hosts_that_have_gone():
    cloud = Cloud(*map(report, "abcde"))
    api = api_of(cloud)
    _, second = api.list_hosts({}, limit=2)

    cloud.scheduler.updates.remove_nodes([(name, name) for name in "bcd"])

    assert [each["host"] for each in api.list_hosts({}, second["marker"], limit=2)] == ["e"]
