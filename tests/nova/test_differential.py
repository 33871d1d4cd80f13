"""Nova's filters, weighers and NUMA fit beside ours, on generated fleets and request sequences.

A case is one request. It reaches our scheduler as Nova would send it. Nova then follows our picks,
and each round must have the same hosts, the same weights, and a pick that is one of Nova's best.
"""

import logging
import os
import random
from collections import Counter
from typing import NamedTuple
from unittest import mock

import pytest
from nova import objects
from nova.scheduler import filters, weights

from scheduler_worker.bus.wire.fanouts import read_aggregate
from scheduler_worker.conf.filter_scheduler import DEFAULT_FILTERS
from scheduler_worker.engine.catalogue import FILTERS, STANDARD_WEIGHERS, WEIGHERS, entry_points
from scheduler_worker.engine.drivers.filter_driver import FilterDriver
from scheduler_worker.service.scheduler import RefusedDecision
from tests.nova import oracle
from tests.nova import placement_cases as cases
from tests.nova.hardware_cases import random_guest, sound_nova_search
from tests.support.builders import Cloud, load_conf

SEQUENCES = int(os.environ.get("DIFFERENTIAL_SEQUENCES", 175))
REQUESTS_PER_SEQUENCE = 12
NOVA_FILTERS = {each.__name__ for each in filters.all_filters()}
NOVA_WEIGHERS = {each.__name__ for each in weights.all_weighers()}


def test_we_have_every_filter_and_weigher_of_nova():
    assert NOVA_FILTERS - entry_points(FILTERS).keys() == set()
    assert NOVA_WEIGHERS - entry_points(WEIGHERS).keys() == set()
    assert NOVA_WEIGHERS - set(STANDARD_WEIGHERS) == set()


@pytest.mark.parametrize("section", ["filter_scheduler", "metrics"])
def test_we_have_every_option_of_nova_with_its_default(section):
    theirs, ours = oracle.CONF[section], load_conf()[section]
    assert {name: ours[name] for name in theirs} == dict(theirs)
    assert oracle.CONF.filter_scheduler.enabled_filters == DEFAULT_FILTERS


def test_placements_are_novas(caplog):
    caplog.set_level(logging.ERROR, "nova")  # it warns of each bad value in the metadata
    seen = Counter()
    for seed in range(SEQUENCES):
        rng, with_hardware = random.Random(seed), seed % 5 < 2
        config = cases.random_config(rng, with_hardware)
        with oracle.nova_host_manager(config) as manager, sound_nova_search():
            twins = Twins(rng, config, manager, with_hardware, seen)
            for number in range(REQUESTS_PER_SEQUENCE):
                try:
                    twins.place_one_request()
                except Exception as error:
                    error.add_note(f"sequence {seed}, request {number}, {config}")
                    raise
                twins.change_something()

    print(dict(seen))
    assert seen["cases"] >= 2000
    assert seen["NUMA or PCI"] >= seen["cases"] / 3
    assert min(seen["placed"], seen["refused"], seen["later rounds"]) >= 300
    assert seen["refused part-way"] >= 20
    # Within one case, each filter both passed and refused hosts, and each weigher ranked them.
    idle = {name for name in NOVA_FILTERS | NOVA_WEIGHERS if seen[name] < 10}
    assert idle == {"AllHostsFilter"}


class Round(NamedTuple):
    scores: dict
    pick: str


class Twins:
    """One cloud, as our scheduler sees it and as Nova's does."""

    def __init__(self, rng, config, manager, with_hardware, seen):
        self.rng, self.manager, self.with_hardware, self.seen = rng, manager, with_hardware, seen
        self.cloud = Cloud(config=config)
        self.nodes, self.facts, self.aggregates, self.claimed = {}, {}, {}, set()
        self.filter_counts = {}
        self._watch_plugins()

        down = rng.choice(cases.HOSTS)
        self.report(down, is_up=False)
        self.cloud.wait(200)
        for host in cases.HOSTS:
            if host != down:
                self.report(host)
        for number in range(5):
            self.set_aggregate(number)
        self.groups = [self._random_group(policy) for policy in cases.POLICIES]

    # The fleet

    def report(self, host, is_up=True):
        if host not in self.facts or self.rng.random() < 0.3:
            self.facts[host] = cases.random_facts(self.rng, host, host)
        facts = self.facts[host]
        report = facts | cases.random_usage(self.rng, facts, self.with_hardware)
        self.cloud.report(report)
        self.nodes[host] = oracle.Node(report, is_up)

    def set_aggregate(self, number):
        aggregate = objects.Aggregate(**cases.random_aggregate(self.rng, number))
        self.aggregates[number] = aggregate
        self.cloud.cache.aggregates.update(
            read_aggregate(oracle.as_sent(aggregate)), self.cloud.clock()
        )

    def change_something(self):
        """What was judged for earlier requests must not outlive the facts."""
        host, chance = self.rng.choice(cases.HOSTS), self.rng.random()
        if chance < 0.2:
            self.set_aggregate(self.rng.randrange(5))
        elif host not in self.claimed:
            if chance < 0.4:
                self.cloud.cache.remove_nodes([(host, host)])
                self.nodes.pop(host, None)
            else:
                self.report(host)

    def _instances(self):
        return {uuid: host for host, node in self.nodes.items() for uuid in node.state.instances}

    # Requests

    def _random_group(self, policy):
        instances = list(self._instances())
        count = self.rng.randrange(2 if policy == "affinity" else 6)
        is_lax = policy == "anti-affinity" and self.rng.random() < 0.4
        return {
            "uuid": cases.random_uuid(self.rng),
            "policy": policy,
            "members": self.rng.sample(instances, min(count, len(instances))),
            "_rules": {"max_server_per_host": "2"} if is_lax else {},
        }

    def _random_request(self):
        rng, instances = self.rng, self._instances()
        guest = random_guest(rng) if self.with_hardware else cases.plain_guest(rng)
        count = rng.choice([1, 1, 2, 4])
        fields = {
            "image_id": rng.choice([*cases.IMAGES, None]),
            "project_id": rng.choice(cases.PROJECTS),
            "scheduler_hints": cases.random_hints(rng, instances),
            **guest.nova_fields(),
        }
        group = rng.choice(self.groups) if rng.random() < 0.4 else None
        if group:
            hosts = sorted({instances[uuid] for uuid in group["members"] if uuid in instances})
            fields["instance_group"] = objects.InstanceGroup(
                hosts=hosts, policies=[group["policy"]], **group
            )
            if group["policy"] == "affinity" and not hosts:
                count = 1  # we look ahead, where Nova may start on a host that is too small
        fields |= self._random_destination()
        if "force_hosts" in fields and rng.random() < 0.5:
            fields["scheduler_hints"]["_nova_check_type"], count = ["rebuild"], 1
            # By naming its cell, Nova says that the instance has been built.
            cell = objects.CellMapping(uuid=cases.CELLS[0])
            fields["requested_destination"] = objects.Destination(
                cell=cell, allow_cross_cell_move=True
            )
        flavor, image = cases.random_flavor(rng, guest), cases.random_image(rng, guest)
        spec = oracle.request_spec(flavor, image, **fields)
        return spec, guest, group, [cases.random_uuid(rng) for _ in range(count)]

    def _random_destination(self):
        chance, hosts = self.rng.random(), self.rng.sample(cases.HOSTS, 3)
        if chance < 0.15:
            cell = objects.CellMapping(uuid=self.rng.choice(cases.CELLS))
            moving = objects.Destination(cell=cell, allow_cross_cell_move=True)
            return {"requested_destination": moving, "ignore_hosts": [hosts[0].upper()]}
        if chance < 0.25 and not self.with_hardware:
            return {"force_hosts": [hosts[0].upper(), *hosts[1:]]}
        return {}

    def place_one_request(self):
        spec, guest, group, uuids = self._random_request()
        if group:
            spec.instance_group.members += uuids
        decision, rounds = self._ask_ours(spec, uuids)
        nodes = self._follow_in_nova(spec, guest, uuids, decision, rounds)

        self.seen["cases"] += 1
        self.seen["NUMA or PCI"] += bool(spec.numa_topology or spec.pci_requests.requests)
        self.seen["later rounds"] += len(rounds[1:])
        self.seen["refused" if decision.refusal else "placed"] += 1
        self.seen["refused part-way"] += bool(decision.refusal and rounds)
        if decision.refusal or "_nova_check_type" in spec.scheduler_hints:
            return
        picks = [first.host for first, *_ in decision.selections]
        assert picks == [each.pick for each in rounds]
        self.nodes |= nodes
        self.claimed.update(picks)
        if group:
            group["members"] = group["members"] + uuids

    def _ask_ours(self, spec, uuids):
        """The decision, and the ranking that the engine made for each instance."""
        rounds, choose = [], FilterDriver._choose

        def choose_and_record(driver, ranking, search):
            pick = choose(driver, ranking, search)
            if len(search.picks) == len(rounds):  # not a second try at a batch that failed
                hosts = [search.fleet.nodes[row].host for row in ranking.rows]
                scores = dict(zip(hosts, ranking.scores.tolist(), strict=True))
                rounds.append(Round(scores, pick.host))
            return pick

        request = self.cloud.reader.read(oracle.as_sent(spec), uuids)
        with mock.patch.object(FilterDriver, "_choose", choose_and_record):
            try:
                return self.cloud.scheduler.select(request), rounds
            except RefusedDecision as refusal:
                return refusal.decision, rounds

    def _follow_in_nova(self, spec, guest, uuids, decision, rounds):
        """Returns the nodes as they would be with the instances on them."""
        demand = oracle.placement_demand(spec)
        is_rebuild = "_nova_check_type" in spec.scheduler_hints
        left = nodes = {host: node.copy() for host, node in self.nodes.items()}
        for host, node in nodes.items():
            node.state.aggregates = [a for a in self.aggregates.values() if host in a.hosts]

        for index, uuid in enumerate(uuids):
            spec.instance_uuid, self.filter_counts = uuid, {}
            offered = [nodes[h].state for h in left if is_rebuild or nodes[h].is_candidate(demand)]
            passing = list(self.manager.get_filtered_hosts(offered, spec, index)) if offered else []
            if index == 0 and (len(rounds) == len(uuids) or not rounds):
                self._compare_steps(decision)
            if index == len(rounds):
                assert passing == [], decision.refusal
                break
            weighed = self.manager.get_weighed_hosts(passing, spec)
            left = {each.obj.host: each.weight for each in weighed}
            scores, pick = rounds[index]
            assert scores == pytest.approx(left, rel=0, abs=1e-9)
            assert left[pick] == pytest.approx(max(left.values()), rel=0, abs=1e-9)
            if decision.selections:
                _compare_limits(decision.selections[index][0].limits, nodes[pick].state.limits)
            nodes[pick].consume(spec, demand)
            spec.numa_topology = guest.nova_fields()["numa_topology"]
        return nodes

    def _compare_steps(self, decision):
        """Filter by filter, so that one cannot cover for another's mistake."""
        ours = {
            step.name: (step.before, step.after)
            for step in decision.steps
            if step.name in NOVA_FILTERS
        }
        assert ours.items() <= self.filter_counts.items()
        for name, (before, after) in self.filter_counts.items():
            assert name in ours or after == before
            self.seen[name] += 0 < after < before

    def _watch_plugins(self):
        def count_hosts(name, filter_all):
            def counting(hosts, spec):
                passing = list(filter_all(hosts, spec))
                if hosts:
                    self.filter_counts[name] = len(hosts), len(passing)
                return passing

            return counting

        def note_ranking(name, weigher, weigh_objects):
            def noting(hosts, spec):
                values = weigh_objects(hosts, spec)
                counts = all(weigher.weight_multiplier(host.obj) for host in hosts)
                self.seen[name] += counts and len(set(values)) > 1
                return values

            return noting

        for each in self.manager.enabled_filters:
            each.filter_all = count_hosts(type(each).__name__, each.filter_all)
        for each in self.manager.weighers:
            each.weigh_objects = note_ranking(type(each).__name__, each, each.weigh_objects)


def _compare_limits(ours, theirs):
    def ratios(limits):
        return limits and (limits.cpu_allocation_ratio, limits.ram_allocation_ratio)

    assert ratios(ours.numa_topology) == ratios(theirs.get("numa_topology"))
