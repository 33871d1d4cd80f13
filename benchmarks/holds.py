"""What a stack takes to place, and what free slots cost the calls that do not use them."""

import contextlib
import random

from benchmarks import workload
from benchmarks.bus import rig
from benchmarks.measure import in_turns, ratio, timed
from scheduler_worker.client import Client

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
