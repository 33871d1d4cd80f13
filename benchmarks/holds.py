"""What a stack takes to place, and what free slots cost the calls that do not use them."""

import contextlib
import random

import pytest

from benchmarks import workload
from benchmarks.bus import rig
from benchmarks.measure import in_turns, ratio, timed
from scheduler_worker.client import Client, NoValidHost, Publisher
from tests.support.waiting import wait_until

STACK = {
    "members": [
        {"name": name, "count": 20, "vcpus": vcpus, "memory_mb": memory_mb, "root_gb": root_gb}
        for name, (vcpus, memory_mb, root_gb) in zip("abcde", workload.FLAVORS, strict=True)
    ],
    "rules": [
        {"members": ["e"], "policy": "anti-affinity", "scope": "rack"},
        {"members": ["c", "d"], "policy": "affinity", "scope": "rack"},
        {"members": ["a", "b", "e"], "policy": "anti-affinity", "scope": "rack"},
    ],
}


def stack(broker):
    rng = random.Random(8)
    with rig(broker, 10_000) as cloud, Client(cloud.url) as client:
        caller = cloud.caller
        caller.size_no_op_reply(caller.select(workload.call(rng)))

        def create():
            seconds = timed(lambda: client.create_hold("stack", stack=STACK))
            client.delete_hold("stack")
            return seconds

        with cloud.reports_arriving(seconds=20):
            no_op = lambda: caller.time_no_op(workload.call(rng))  # noqa: E731
            ours, base = in_turns(15, (create, 1), (no_op, 25))
    yield ratio("A stack of 100 in 5 sizes under 3 rack rules", ours.median, base.median, 125)


def free_slots(broker):
    """Two workers side by side, of which one has the slots, in ten holds."""
    rng = random.Random(9)
    with contextlib.ExitStack() as running:
        held, plain = (running.enter_context(rig(broker, 10_000)) for _ in range(2))
        with Client(held.url) as client:
            for number in range(10):
                client.create_hold(f"hold-{number}", vcpus=2, memory_mb=65_536, count=1_000)
        for cloud in held, plain:
            running.enter_context(cloud.reports_arriving(seconds=60))
        ours, base = in_turns(
            40,
            (lambda: held.caller.time_select(workload.call(rng)), 25),
            (lambda: plain.caller.time_select(workload.call(rng)), 25),
        )
    yield ratio("A call with 10,000 free slots, against none", ours.median, base.median, 1.2)


def troubled_holds(broker):
    """Each kind of boot, beside the same kind on a worker that has no holds."""
    rng = random.Random(10)
    with contextlib.ExitStack() as running:
        held, plain = (running.enter_context(rig(broker, 10_000)) for _ in range(2))
        client, twin = (running.enter_context(Client(each.url)) for each in (held, plain))
        for cloud in held, plain:
            running.enter_context(cloud.reports_arriving(seconds=180))

        def compare(work, target, hold=None, policy=None, is_refused=False):
            """With a policy, each boot joins a group of its own that has a member on one host."""

            def boot(caller, hints):
                asked = {"vcpus": 1, "memory_mb": 2048, "root_gb": 10, "hints": hints}
                if policy:
                    group = {"uuid": workload.some_uuid(rng), "policy": policy}
                    asked["spec"] = {"instance_group": group | {"hosts": [next(hosts)]}}
                with (
                    pytest.raises(NoValidHost) if hints and is_refused else contextlib.nullcontext()
                ):
                    caller.select(**asked)

            ours, base = in_turns(
                10,
                (lambda: timed(boot, client, {"hold": hold()} if hold else {}), 10),
                (lambda: timed(boot, twin, {}), 10),
            )
            return ratio(work, ours.median, base.median, target)

        def hosts_with_a_free_slot():
            slots = client.show_hold("large")["slots"]
            found = sorted({slot["host"] for slot in slots if slot["state"] == "free"})
            return iter(rng.sample(found, len(found)))

        client.create_hold("large", vcpus=2, memory_mb=65_536, root_gb=20, count=10_000)
        yield compare("A boot into a hold of 10,000 slots", 4, lambda: "large")
        hosts = hosts_with_a_free_slot()
        yield compare("The same with anti-affinity", 4, lambda: "large", "anti-affinity")
        hosts = hosts_with_a_free_slot()
        yield compare("The same with affinity", 10, lambda: "large", "affinity")
        client.delete_hold("large")

        # The holds may use only one host, so room that comes free elsewhere is searched in vain.
        only = {"host": "only", "vcpus": 1000, "memory_mb": 1 << 22, "local_gb": 100_000}
        publisher = running.enter_context(Publisher(held.url))
        publisher.publish([only])
        wait_until(lambda: client.status()["hosts"] > 10_000)
        for number in range(1_000):
            size = {"vcpus": 1, "memory_mb": 2048, "root_gb": 10}
            client.create_hold(f"hold-{number}", force_hosts=["only"], **size)
        publisher.publish([only | {"enabled": False}])
        wait_until(lambda: all(hold["short"] for hold in client.list_holds()))
        yield compare("A boot beside 1,000 short holds", 4)
        yield compare("The same with affinity", 10, policy="affinity")

        def any_hold():
            return f"hold-{rng.randrange(1_000)}"

        yield compare("A refused boot into one of them", 4, any_hold, is_refused=True)
