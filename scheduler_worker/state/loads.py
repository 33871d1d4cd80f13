"""Follows measured load over time: how long a node has been hot, and which instances are new.

A reading is an average of the last minutes, so it is slow to show an instance that has come or
gone. What is remembered here lets `state/fleet/load.py` correct for that.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from scheduler_worker.model.load import Arrival, Load
from scheduler_worker.model.report import VCPU, Instance
from scheduler_worker.model.spec import Spec
from scheduler_worker.model.value import NodeKey
from scheduler_worker.state.claims.book import ClaimBook
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.fleet.load import busy_cpus, shared_cpus
from scheduler_worker.state.fleet.state import HostState

_Listing = Mapping[str, Instance]


class _Departure(NamedTuple):
    at: float
    node_key: NodeKey
    cpus: float | None


class LoadTracker:
    """It does nothing for a node that has never had a reading."""

    def __init__(self, fleet: Fleet, claims: ClaimBook) -> None:
        self._fleet = fleet
        self._claims = claims
        # These instances have lately left a node. The earliest comes first.
        self._departures = OrderedDict[str, _Departure]()

    # What an instance uses

    def measured_cpus(self, uuid: str) -> float | None:
        """The shared CPUs that the instance was last seen to keep busy, wherever that was."""
        on_nodes = (_last_seen_use(node, uuid, node.listed) for node in self._fleet.locate(uuid))
        in_claims = (claim.measured_cpus for claim in self._claims.of_instance(uuid))
        return max((cpus for cpus in (*on_nodes, *in_claims) if cpus is not None), default=None)

    def expected_cpus(self, uuid: str, spec: Spec) -> float:
        """The shared CPUs that the instance will keep busy on the node that it goes to."""
        measured = self.measured_cpus(uuid)
        estimate = self._fleet.settings.load.estimate
        return estimate(spec.demand.resources) if measured is None else measured

    # Changes

    def take_readings(self, readings: Iterable[tuple[NodeKey, Load]], now: float) -> None:
        """Takes in readings that came without a report. That of an unknown node is dropped."""
        for key, reading in readings:
            if node := self._fleet.get(key):
                self.review(node, reading, node.report.instances, now)
                node.count_load()
                self._fleet.write_load(node)

    def review(
        self, node: HostState, reading: Load | None, listed_before: _Listing | None, now: float
    ) -> None:
        """Updates `node.load` for a new report, a new reading, or both."""
        old, listed = node.load and self._without_old_news(node.load, now), node.report.instances
        if old and listed is not listed_before and listed is not None and listed_before is not None:
            for uuid in listed_before.keys() - listed.keys():
                self._note_departure(node, uuid, listed_before, now)
            old = self._with_arrivals(node, old, listed.keys() - listed_before.keys(), now)
        if load := self._taken_in(node, reading, old, now) if reading else old:
            node.load = replace(load, hot_since=self._hot_since(node, load, old, now))

    def forget_future_readings(self, now: float) -> None:
        """After the clock was set back, a reading would otherwise seem fresh for too long."""
        for node in self._fleet.nodes:
            if node.load and (node.load.measured_at or 0) > now:
                node.load = replace(node.load, measured_at=0)
                self._fleet.write_load(node)

    def _without_old_news(self, load: Load, now: float) -> Load:
        """Forgets the node's arrivals, and the fleet's departures, that no longer matter."""
        settings = self._fleet.settings.load
        young_since = now - settings.settling_time
        lately = min(now - settings.cool_down, young_since)
        while self._departures and next(iter(self._departures.values())).at < young_since:
            self._departures.popitem(last=False)
        if not (load.arrivals or load.moved_at):
            return load
        return replace(
            load,
            arrivals={uuid: x for uuid, x in load.arrivals.items() if x.at > young_since},
            moved_at={uuid: at for uuid, at in load.moved_at.items() if at > lately},
        )

    def _taken_in(self, node: HostState, reading: Load, old: Load | None, now: float) -> Load:
        listed = node.announced if node.report.instances is None else node.report.instances
        if reading.measured_at is not None:
            # It comes from a snapshot, or from an export in which somebody may have edited `cpu`.
            return replace(reading, own=_own_load(reading.cpu, reading.instances, listed, reading))
        given = reading.instances
        # A guest that the node has never listed stays part of the host's own load. Taking the keys
        # from the listing lets the two share their strings.
        instances = {uuid: given[uuid] for uuid in listed if uuid in given}
        if len(instances) < len(given):
            instances |= {x: given[x] for x in given.keys() - instances if self._has_left(x, now)}
        own = _own_load(reading.cpu, instances, listed, old)
        return replace(
            old or reading, cpu=reading.cpu, instances=instances, measured_at=now, own=own
        )

    def _has_left(self, uuid: str, now: float) -> bool:
        """A worker that has just started has seen no departure, but a report may date the move."""
        since = now - self._fleet.settings.load.settling_time
        entries = (node.listed.get(uuid) for node in self._fleet.locate(uuid))
        return uuid in self._departures or any(x and (x.moved_at or 0) > since for x in entries)

    def _hot_since(self, node: HostState, load: Load, old: Load | None, now: float) -> float | None:
        settings = self._fleet.settings.load
        if node.share_of_vcpus(busy_cpus(load, node.report).present) <= settings.hot:
            return None
        if old:
            has_gap = (load.measured_at or 0) - (old.measured_at or 0) > settings.stale_after
            return now if old.hot_since is None or has_gap else old.hot_since
        if load.hot_since is not None:
            return load.hot_since
        # A first reading is an average over minutes, and so it counts as lasting heat, unless its
        # publisher knows better.
        if load.previous_cpu is None:
            return 0
        earlier = busy_cpus(replace(load, cpu=load.previous_cpu), node.report).present
        return 0 if node.share_of_vcpus(earlier) > settings.hot else now

    def _note_departure(self, node: HostState, uuid: str, listed: _Listing, now: float) -> None:
        self._departures[uuid] = _Departure(now, node.key, _last_seen_use(node, uuid, listed))
        self._departures.move_to_end(uuid)

    def _with_arrivals(self, node: HostState, load: Load, uuids: set[str], now: float) -> Load:
        if not uuids:
            return load
        arrivals, moved_at = dict(load.arrivals), dict(load.moved_at)
        for uuid in uuids:
            cpus, departure = self.measured_cpus(uuid), self._departures.get(uuid)
            if cpus is None and departure:
                cpus = departure.cpus
            arrivals[uuid] = Arrival(now, self._first_guess(node, uuid) if cpus is None else cpus)
            is_elsewhere = any(x is not node and uuid in x.listed for x in self._fleet.locate(uuid))
            if is_elsewhere or (departure and departure.node_key != node.key):
                moved_at[uuid] = now
        return replace(load, arrivals=arrivals, moved_at=moved_at)

    def _first_guess(self, node: HostState, uuid: str) -> float:
        """Goes by the size in the instance's claim or in its entry, or else by one vCPU."""
        estimate = self._fleet.settings.load.estimate
        for claim in self._claims.of_instance(uuid):
            return estimate(claim.usage.resources)
        shape = (node.report.instances or {})[uuid].shape
        return estimate(shape.spec.demand.resources if shape and shape.spec else {VCPU: 1})


def _own_load(cpu: float, instances: dict[str, float], listed: _Listing, old: Load | None) -> float:
    """Returns the busy CPUs of a host that are not those of its measured instances.

    The host's average has an unknown part of each instance that has lately moved in or out. So the
    figure is taken to be what it was before, as far as the new reading allows.
    """
    least = cpu - math.fsum(instances.values())
    if old is None:
        return max(least, 0)
    moved = (instances.keys() - listed.keys()) | (old.arrivals.keys() & old.moved_at.keys())
    most = least + math.fsum(instances.get(uuid, 0) for uuid in moved)
    return max(min(old.own, most), least, 0)


def _last_seen_use(node: HostState, uuid: str, listed: _Listing) -> float | None:
    if not (load := node.load) or not (instance := listed.get(uuid)):
        return None
    if instance.mobility.state == "stopped":
        return 0
    measured = shared_cpus(load, uuid, instance, node.has_pcpu)
    # An instance that has just arrived is likely to use more than it has been seen to.
    arrival = load.arrivals.get(uuid)
    return max(measured or 0, arrival.cpus) if arrival else measured
