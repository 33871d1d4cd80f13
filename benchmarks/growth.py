"""Ten times the state must cost about ten times the CPU, wherever a worker handles all of it."""

import contextlib
import functools
import gc
import random
import tempfile
import time

from benchmarks import workload
from benchmarks.measure import in_turns, ratio
from scheduler_worker.cmd import garbage
from scheduler_worker.model.groups import Group, Membership
from scheduler_worker.model.policies import Policy
from scheduler_worker.service.export import Exports
from scheduler_worker.service.inspector import Inspector
from tests.support.builders import Clock, Cloud, group, report

TENFOLD_TARGET = 14


def cpu_seconds(action):
    gc.collect()
    start = time.process_time()
    action()
    return time.process_time() - start


@contextlib.contextmanager
def two_workers(*reports):
    """Both have read the ledger so far."""
    clock = Clock()
    with tempfile.TemporaryDirectory() as directory:
        url = f"sqlite:///{directory}/ledger.sqlite"
        workers = [Cloud(*reports, ledger_url=url, clock=clock) for _ in range(2)]
        for worker in workers:
            worker.scheduler.sync()
        yield workers


def claims_on_a_host(count):
    """One worker makes them, a second reads them, and they expire."""
    host = report("large", vcpus=count, memory_mb=1024 * count, local_gb=10 * count)
    with two_workers(host) as (first, second):

        def live_and_expire():
            first.select(count)
            second.scheduler.sync()
            first.wait(first.conf.ledger.claim_ttl + 1)
            second.scheduler.sync()

        return cpu_seconds(live_and_expire)


def fleet_wide_aggregates(count, hosts=2000):
    """One worker is told of them, a second reads them, and each places in one."""
    with two_workers(*map(workload.report, range(hosts))) as workers:

        def hear_and_use():
            for number in range(count):
                names = map(workload.host_name, range(hosts))
                workers[0].aggregate(f"all-{number}", names, availability_zone="all")
            for worker in workers:
                worker.scheduler.sync()
                worker.select(availability_zone="all")

        return cpu_seconds(hear_and_use)


def group_members(count):
    """One worker places them apart, and a second reads them and places one more."""
    with two_workers(*map(workload.report, range(2 * count))) as (first, second):
        apart = {"instance_group": group("anti-affinity")}
        return cpu_seconds(lambda: (first.select(count, **apart), second.select(**apart)))


def ledger_records(count):
    """A worker starts on that many members of groups, 30 to a host, and answers a call."""
    rng = random.Random(count)
    places = [
        Membership(workload.some_uuid(rng), host, host, (f"group-{number // 10}",))
        for number in range(count)
        for host in [workload.host_name(number // 30)]
    ]
    reports = [
        report(some[0].host, instances=[each.instance_uuid for each in some])
        for some in (places[start : start + 30] for start in range(0, count, 30))
    ]
    with tempfile.TemporaryDirectory() as directory:
        worker = Cloud(*reports, ledger_url=(url := f"sqlite:///{directory}/ledger.sqlite"))
        with Cloud(ledger_url=url).scheduler.ledger.transaction() as transaction:
            groups = [Group(each.group_ids[0], Policy.SOFT_AFFINITY) for each in places]
            transaction.write({(type(each), each.id): each for each in (*places, *groups)})
        del places, reports, transaction
        return cpu_seconds(worker.select)


def exported_hosts(count):
    """A worker sends all the pages of `host export`."""
    scheduler = Cloud(*map(workload.report, range(count))).scheduler
    exports = Exports(scheduler, Inspector(scheduler))

    def send_all():
        page = exports.begin()
        while page["next"] is not None:
            page = exports.resume(page["id"], page["next"])

    with garbage.collect_after(garbage.IN_A_WORKER):
        return cpu_seconds(send_all)


def tenfold():
    for work, measure, count, rounds in (
        ("claims on a host", claims_on_a_host, 500, 5),
        ("aggregates of all hosts", fleet_wide_aggregates, 10, 3),
        ("members of a group", group_members, 200, 3),
        ("ledger records at a start", ledger_records, 30_000, 1),
        ("hosts in an export", exported_hosts, 10_000, 1),
    ):
        more, less = in_turns(
            rounds, *((functools.partial(measure, n * count), 1) for n in (10, 1))
        )
        work = f"CPU for {10 * count:,} {work}, against {count:,}"
        yield ratio(work, more.median, less.median, TENFOLD_TARGET)
