"""A cache that has lived through calls, drafts and reports equals one that is built afresh."""

import contextlib
import random

import pytest

from scheduler_worker.model.errors import InvalidRequest, NoValidHost, SchedulerUnavailable
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.snapshot import Snapshot
from tests.support.builders import group, new_uuids
from tests.support.domains import GROUP_FILTERS
from tests.support.hardware import cell
from tests.support.holds import GB, MOVE, Site, hint, host, member, rule

HOSTS, HOLDS = "abcd", "xyz"
PLAIN = [
    {},
    {"memory_mb": 2 * GB},
    {"instance_group": group("anti-affinity", "apart")},
    {"instance_group": group("affinity", "together")},
]
NUMA = [{"memory_mb": size * GB, "extra_specs": {"hw:numa_nodes": "1"}} for size in (1, 2, 3)]


class Life:
    """Each public method is one thing that may happen to a worker."""

    def __init__(self, rng, shapes):
        self._rng, self._shapes = rng, shapes
        self._host_of = {}
        filters = ["ComputeFilter", "NUMATopologyFilter", *GROUP_FILTERS]
        self.site = Site(*map(self._report, HOSTS), enabled_filters=filters)

    def _report(self, name, **fields):
        listed = (uuid for uuid, where in self._host_of.items() if where == name)
        cells = [cell(0, shared=8, memory=4 * GB), cell(1, shared=8, memory=5 * GB)]
        return host(name, *listed, gigabytes=9, numa_cells=cells, **fields)

    def _any_instance(self):
        return self._rng.choice([*self._host_of, *new_uuids(1)])

    def boot(self):
        (uuid,), rng = new_uuids(1), self._rng
        fields = rng.choice(self._shapes) | rng.choice([{}, hint(rng.choice(HOLDS))])
        (self._host_of[uuid],) = self.site.select(uuids=[uuid], **fields)

    def move(self):
        uuid = self._any_instance()
        (self._host_of[uuid],) = self.site.select(uuids=[uuid], **MOVE)

    def delete(self):
        self._host_of.pop(uuid := self._any_instance(), None)
        self.site.scheduler.release([uuid])

    def report(self):
        self.site.report(self._report(self._rng.choice(HOSTS), enabled=self._rng.random() < 0.8))

    def remove_node(self):
        name = self._rng.choice(HOSTS)
        self.site.scheduler.updates.remove_nodes([(name, name)])

    def let_claims_end(self):
        self.site.clock.now += 400
        self.site.report(*map(self._report, HOSTS))

    def create_hold(self):
        rng = self._rng
        rules = rng.choice([{}, {"rules": [rule("anti-affinity", "vm")]}])
        slots = member(count=rng.randint(1, 3), **rng.choice(self._shapes))
        self.site.holds.create(rng.choice(HOLDS), slots, **rules)

    def resize_hold(self):
        self.site.holds.set(self._rng.choice(HOLDS), count=self._rng.randint(1, 4))

    def delete_hold(self):
        self.site.holds.delete(self._rng.choice(HOLDS))


EVENTS = [
    *[Life.boot] * 5,
    *[Life.report, Life.create_hold] * 3,
    *[Life.move, Life.delete, Life.remove_node, Life.let_claims_end],
    *[Life.resize_hold, Life.delete_hold],
]


def ids(records):
    return sorted(record.id for record in records)


def contents(cache):
    """The records, and all that the nodes and the indexes have worked out from them."""
    fleet, slots = cache.fleet, cache.slots
    found = {(type(record), record.id): record for record in cache.records}
    found["counts"] = +slots.counts, ids(cache.claims.open())
    for node in fleet.nodes:
        figures = [column[node.row] for column in fleet.figures]
        found[node.key, "figures"] = figures, dict(node.instances), node.resource_usage()
        found[node.key, "reserved"] = node.reserved_count, dict(node.reserved)
        found[node.key, "hardware"] = node.hardware, node.hardware_overbooked
        found[node.key, "records"] = [
            ids(look_up(node.key))
            for look_up in (cache.claims.on_node, cache.memberships.on_node, slots.charged_to)
        ]
    tags = [(hold.id, each.name) for hold in cache.holds for each in hold.members]
    for tag in (*tags, *ids(cache.groups)):
        by_node = {node.key: slots.free_by_node(tag)[node.row] for node in fleet.nodes}
        found[tag] = ids(slots.free(tag)), by_node, ids(cache.members.of_group(tag))
    for slot in slots:
        nodes = [node.key for node in fleet.locate(slot.id)]
        found[slot.id] = slots.state_of(slot), ids(cache.members.of_slot(slot.id)), nodes
    return found


def rebuilt(cache, now):
    """Which slots are short is not stored, so the new cache is told."""
    fresh = Snapshot.of(cache, now).restore(cache.fleet.settings)
    for slot in cache.slots:
        fresh.slots.judge(slot, is_short=cache.slots.state_of(slot) == "short")
    return fresh


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shapes", [PLAIN, NUMA], ids=["plain", "numa"])
def test_the_books_agree_with_a_rebuilt_cache_and_outlast_any_draft(shapes, seed):
    rng = random.Random(seed)
    life = Life(rng, shapes)
    site = life.site
    for event in rng.choices(EVENTS, k=50):
        with contextlib.suppress(NoValidHost, InvalidRequest, SchedulerUnavailable):
            event(life)
        site.wait(1)
        site.scheduler.sync()
        cache, now = site.cache, site.clock()
        lived = contents(cache)
        assert contents(rebuilt(cache, now)) == lived

        with Draft(cache, now) as draft:
            draft.remove([record for record in cache.records if rng.random() < 0.3])
        assert contents(cache) == lived
        assert not cache.records.unsaved
