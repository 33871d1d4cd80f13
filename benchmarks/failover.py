"""What the reserve for failures leaves idle, beside other ways to keep room, and what it costs."""

import contextlib
import functools
import random
import time
from typing import NamedTuple

import numpy as np

from benchmarks import workload
from benchmarks.bus import rig
from benchmarks.measure import Result, in_turns, ratio
from scheduler_worker.cmd.manage.inputs.fleets import read_export
from scheduler_worker.service.configuration import cache_settings, request_reader, whole_engine
from scheduler_worker.state.draft import Draft
from tests.support.builders import load_conf, new_uuids, spec

GB = 1024
HOSTS, HOSTS_PER_RACK = 120, 10
# vCPUs, overcommit included, and GiB of RAM.
MACHINES = [(96, 192), (128, 256), (192, 384), (256, 512)]
# vCPUs and GiB of RAM, and how often each is asked for.
FLAVORS = {(1, 2): 20, (2, 4): 30, (2, 8): 10, (4, 6): 10, (4, 16): 15, (8, 24): 10, (16, 64): 5}
LARGEST = max(FLAVORS)
# A cloud is full when so many requests in a row have been refused.
REFUSALS = 50


class Cloud:
    """A fleet of mixed hardware, filled through the engine with no ledger or bus."""

    def __init__(self, seed, scope):
        rng = random.Random(seed)
        self.machines = {workload.host_name(n): rng.choice(MACHINES) for n in range(HOSTS)}
        self.domain_of = {
            name: name if scope == "host" else f"r{n // HOSTS_PER_RACK}"
            for n, name in enumerate(self.machines)
        }
        self.domains = {}
        for name, domain in self.domain_of.items():
            self.domains.setdefault(domain, []).append(name)
        self.largest = max(self.domains.values(), key=self.gigabytes)
        self._seed = seed

    def gigabytes(self, hosts):
        return sum(self.machines[name][1] for name in hosts)

    def fill(self, config=None, kept=None, most=np.inf):
        """`kept` is what each host keeps back, and `most` the RAM that may be used in all."""
        conf, rng = load_conf(config), random.Random(self._seed)
        reports = [self._report(name, *(kept or {}).get(name, (0, 0))) for name in self.machines]
        snapshot = read_export([{"hosts": reports}])
        cache, engine = snapshot.restore(cache_settings(conf)), whole_engine(conf, random.Random(0))
        reader, placed, refusals, used = request_reader(conf), [], 0, 0
        while refusals < REFUSALS:
            ((vcpus, gigabytes),) = rng.choices(list(FLAVORS), FLAVORS.values())
            request = reader.read(spec(vcpus, gigabytes * GB, 0), new_uuids(1), False)
            with Draft(cache, snapshot.taken_at) as draft:
                selections = (
                    engine.place(draft, request).selections if used + gigabytes <= most else ()
                )
                draft.keep()
            refusals = 0 if selections else refusals + 1
            for first, *_ in selections:
                placed.append((first.host, (vcpus, gigabytes)))
                used += gigabytes
        return placed

    def _report(self, name, kept_vcpus, kept_gigabytes):
        vcpus, gigabytes = self.machines[name]
        return {
            "host": name,
            "vcpus": vcpus,
            "vcpus_used": kept_vcpus,
            "cpu_allocation_ratio": 1,
            "memory_mb": gigabytes * GB,
            "memory_mb_used": kept_gigabytes * GB,
            "instances": [],
            "labels": {"rack": self.domain_of[name]},
        }

    def homeless(self, placed):
        """The most instances that one failure would leave without a host.

        This shares no code with the scheduler. It is generous: it tries three ways to pack, with
        the largest instances first, and takes the best.
        """
        names = list(self.machines)
        free = np.array([self.machines[name] for name in names], float)
        sizes = {domain: [] for domain in self.domains}
        for host, size in placed:
            free[names.index(host)] -= size
            sizes[self.domain_of[host]].append(size)
        return max(
            min(
                _left_over(free[[self.domain_of[x] != domain for x in names]], own, choose)
                for choose in (_first, _tightest, _roomiest)
            )
            for domain, own in sizes.items()
        )


def _left_over(free, sizes, choose):
    left_over = 0
    for size in sorted(sizes, key=lambda size: size[::-1], reverse=True):
        if (rows := np.flatnonzero((free >= size).all(axis=1))).size:
            free[rows[choose(free[rows, 1])]] -= size
        else:
            left_over += 1
    return left_over


def _first(free):
    return 0


_tightest, _roomiest = np.argmin, np.argmax


class Outcome(NamedTuple):
    # The RAM that stays idle beyond what a cloud with no reserve leaves, in largest domains.
    idle: float
    homeless: int


def _peers(cloud):
    """Each keeps as much as its users would set for the largest domain."""
    whole, largest = cloud.gigabytes(cloud.machines), cloud.gigabytes(cloud.largest)
    yield "a spare domain", cloud.fill(kept={x: cloud.machines[x] for x in cloud.largest})
    yield "a percentage", cloud.fill(most=whole - largest)
    # Each instance counts as one of the largest flavor, and the largest domain's slots stay free.
    slots = {x: int(min(np.array(size) // LARGEST)) for x, size in cloud.machines.items()}
    allowed = sum(slots.values()) - max(sum(map(slots.get, x)) for x in cloud.domains.values())
    yield "slots of the largest flavor", cloud.fill()[:allowed]


def idle_room(broker):
    for scope in "host", "rack":
        outcomes = {}
        for seed in range(3):
            cloud = Cloud(seed, scope)
            unreserved = sum(size[1] for _, size in cloud.fill())
            for name, placed in (
                ("ours", cloud.fill({"failover": {"scope": scope}})),
                *_peers(cloud),
            ):
                idle = unreserved - sum(size[1] for _, size in placed)
                outcome = Outcome(idle / cloud.gigabytes(cloud.largest), cloud.homeless(placed))
                outcomes.setdefault(name, []).append(outcome)
        worst = {
            name: Outcome(*map(max, zip(*each, strict=True))) for name, each in outcomes.items()
        }
        ours = worst.pop("ours")
        idle = ", ".join(f"{name} {each.idle:.2f}" for name, each in worst.items())
        homeless = ", ".join(f"{name} {each.homeless}" for name, each in worst.items())
        yield Result(
            f"Idle room for any one {scope}, in largest {scope}s", ours.idle, 1.3, "x", idle
        )
        yield Result(
            f"Instances homeless after the worst {scope} fails", ours.homeless, 0, "", homeless
        )


def crowded(index, minute=0):
    """A host that is 85% full, with 30 instances and a change every minute."""
    return workload.inhabited(index, minute * workload.MINUTES_PER_CHANGE, 30, 0.85)


def reserve_cost(broker):
    """Two workers side by side, of which one keeps a reserve."""
    for scope in "host", "rack":
        rng = random.Random(10)
        with contextlib.ExitStack() as running:
            kept, plain = (
                running.enter_context(rig(broker, 10_000, config, crowded))
                for config in ({"failover": {"scope": scope}}, {})
            )
            for cloud in kept, plain:
                running.enter_context(cloud.reports_arriving(seconds=120))
            ours, base = in_turns(
                40, *((functools.partial(_time_call, x, rng), 25) for x in (kept, plain))
            )
            work = f"A call with a reserve by {scope}, against none"
            yield ratio(work, ours.median, base.median, 1.5)
            yield ratio("The same, by the means", np.mean(ours), np.mean(base), 1.5)

            before, began = [x.cpu_seconds() for x in (kept, plain)], time.monotonic()
            time.sleep(40)
            ours, base = (
                (x.cpu_seconds() - earlier) / (time.monotonic() - began)
                for x, earlier in zip((kept, plain), before, strict=True)
            )
            detail = f"{ours:.3f} of a core against {base:.3f}"
            yield Result(f"The idle worker's extra CPU, by {scope}", ours - base, 0.1, "", detail)
            ours, base = (x.process.memory_info().rss / 1e6 for x in (kept, plain))
            yield Result(
                "Its memory", ours / base, 1.5, "x", f"{ours:.0f} MB against {base:.0f} MB"
            )


def _time_call(cloud, rng):
    return cloud.caller.time_select(workload.call(rng))
