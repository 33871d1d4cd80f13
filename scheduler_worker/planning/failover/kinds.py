"""Sorts instances into kinds, by asking the real checks and filters where each could be rebuilt."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from oslo_config import cfg

from scheduler_worker.engine import always_on
from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filters.compute import ComputeFilter
from scheduler_worker.engine.filters.inventory import OpenNodeCheck, ResourceFilter, TraitCheck
from scheduler_worker.engine.filters.load import IoOpsFilter, NumInstancesFilter
from scheduler_worker.engine.filters.numa import NUMATopologyFilter
from scheduler_worker.engine.filters.pci import PciPassthroughFilter
from scheduler_worker.engine.filters.pools import PoolCheck
from scheduler_worker.engine.filters.providers import ProviderCheck
from scheduler_worker.engine.filters.rule_filter import RuleFilter
from scheduler_worker.engine.guard import applicable, passing
from scheduler_worker.model.errors import InvalidRequest, NoValidHost, PluginFailed
from scheduler_worker.model.hardware import (
    FitRules,
    HardwareDemand,
    HostHardware,
    PciPool,
    PciRequest,
)
from scheduler_worker.model.holds import HOLD_HINT, MEMBER_HINT
from scheduler_worker.model.report import VCPU, Instance
from scheduler_worker.model.request import Request
from scheduler_worker.model.spec import CHECK_TYPE_HINT, Destination, Spec
from scheduler_worker.planning.moves.features import features_of, read_machine
from scheduler_worker.planning.moves.guests import with_rule_hints
from scheduler_worker.planning.moves.migration import nodes_like
from scheduler_worker.planning.moves.obstacles import keeps_from_evacuation
from scheduler_worker.plugin import Filter, HostState, Mask, Search
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.columns.table import Rows
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.fleet import Change
from scheduler_worker.state.fleet.pools import PoolId
from scheduler_worker.state.hardware.fit import consume
from scheduler_worker.state.hardware.pci import serves
from scheduler_worker.state.hardware.release import without_guests

# Limits on the number of a node's instances are counted as if this were a resource class.
INSTANCES = "instances"

# `room.py`, `needs.py` and `pools.py` do the work of these steps. Builds under way soon end, so
# IoOpsFilter has no say at all.
_SKIPPED_STEPS = (
    ComputeFilter,
    OpenNodeCheck,
    NumInstancesFilter,
    RuleFilter,
    IoOpsFilter,
    PoolCheck,
)
_HARDWARE_STEPS = NUMATopologyFilter, PciPassthroughFilter
_PASSING_HINTS = frozenset({HOLD_HINT, MEMBER_HINT, CHECK_TYPE_HINT, "group", "group_scope"})
_ANY_UUID = "fa110fe2-0000-4000-8000-000000000000"
# When there are more samples than this, the older half is dropped.
_MAX_SAMPLES = 200_000

# What an instance takes from a node without a PCPU inventory, and from a node with one.
Amounts = tuple[dict[str, int], ...]
# These are a node's free devices, and those that its instances asked for.
_Devices = tuple[tuple[PciPool, ...], tuple[PciRequest, ...]]


def amounts_of(request: Request) -> Amounts:
    return tuple(request.demand.on_node(has_pcpu) | {INSTANCES: 1} for has_pcpu in (False, True))


class Judge(NamedTuple):
    """What it takes to ask where an instance could be built again."""

    engine: Engine
    read_request: Callable[[Instance], Request]
    may_read_keys: bool


class Sample(NamedTuple):
    """An instance that stands for all those which were described in the same words."""

    # A report describes a running instance, and a claim or a hold one that is still to come.
    description: Instance | Spec
    node: HostState
    # The ids of the placement rules' groups that it is in.
    rule_ids: tuple[str, ...]
    home_pools: tuple[PoolId, ...]


@dataclasses.dataclass(eq=False)
class Kind:
    """Instances that take the same room and suit the same nodes. Kinds are compared by identity."""

    # This is the request of one of them.
    request: Request
    # These nodes would take one if they were up and empty.
    suitable: Mask
    hardware: HardwareDemand | None = None
    # The verdicts of these steps depend on what a node holds, so they are asked each time.
    live_steps: tuple[Filter, ...] = ()
    # Those parts of the request that the live steps and the rules may read, in words.
    particulars: str = ""
    # The instances have their room in these shared pools already.
    home_pools: tuple[PoolId, ...] = ()

    def __post_init__(self) -> None:
        self.amounts = amounts_of(self.request)
        self.ram = self.request.flavor.memory_mb
        self.size = repr(([sorted(x.items()) for x in self.amounts], self.hardware))

    def suit(self, nodes: Mask, name_rank: Rows) -> None:
        """Sets the suitable nodes, and what follows from them."""
        self.suitable = nodes
        by_name = np.empty_like(nodes)
        by_name[name_rank] = nodes
        # Two kinds with the same key are one.
        self.key = self.size, self.particulars, self.home_pools, np.packbits(by_name).tobytes()
        # Kinds get their fallbacks in this order, the hardest first. It depends on nothing that
        # differs from one worker to the next.
        count, cpus = int(np.count_nonzero(nodes)), self.amounts[False].get(VCPU, 0)
        self.order = count, self.hardware is None, -self.ram, -cpus, self.key


class Revision(NamedTuple):
    """What has changed, now that a sample has been judged again."""

    # This was the sample's kind, and these nodes no longer suit that.
    kind: Kind | None
    lost: list[HostState]
    # The sample is now of another kind, so the instances must be counted again.
    has_split: bool


class Kinds:
    """Knows the kind of each sample. It is None if nobody can tell, as for an unknown size."""

    def __init__(self, judge: Judge, cache: HostCache) -> None:
        self._judge = judge
        self._cache = cache
        self.by_description: dict[Hashable, Kind | None] = {}
        self._samples: dict[Hashable, Sample] = {}
        self._all = weakref.WeakSet[Kind]()
        self._by_key = weakref.WeakValueDictionary[Hashable, Kind]()
        # A review judges every sample again. These are still to come, and those kinds have had one.
        self._to_review: list[Hashable] = []
        self._reviewed = weakref.WeakSet[Kind]()

    def add(self, description_key: Hashable, sample: Sample, now: float) -> Kind | None:
        if len(self._samples) >= _MAX_SAMPLES:
            for key in list(self._samples)[: _MAX_SAMPLES // 2]:
                del self._samples[key], self.by_description[key]
        kind = self._kind_of(sample, now)
        kind = kind and self._by_key.setdefault(kind.key, kind)
        self._samples[description_key], self.by_description[description_key] = sample, kind
        return kind

    def follow_rows(self, old_rows: Rows) -> None:
        """Nodes have come or gone. `old_rows` has each one's earlier row, or -1 if it is new."""
        kinds = list(self._all)
        for kind in kinds:
            kind.suit(np.append(kind.suitable, False)[old_rows], self._cache.fleet.name_rank)
        self._by_key = weakref.WeakValueDictionary((kind.key, kind) for kind in kinds)

    @property
    def is_reviewing(self) -> bool:
        return bool(self._to_review)

    def begin_review(self) -> None:
        """One sample of each kind comes first, as the others nearly always agree with it.

        Then come those that the last review has not reached, so that none waits for ever.
        """
        firsts = {kind: key for key, kind in self.by_description.items()}
        in_turn = dict.fromkeys((*firsts.values(), *reversed(self._to_review), *self._samples))
        self._to_review = list(reversed(in_turn))
        self._reviewed.clear()

    def review_one(self, now: float) -> Revision | None:
        """Judges the next sample again, since the nodes may have changed."""
        key = self._to_review.pop()
        if key not in self._samples:
            return None
        old, new = self.by_description[key], self._kind_of(self._samples[key], now)
        is_first = old not in self._reviewed
        self._reviewed.update(filter(None, [old]))
        if (new and new.key) == (old and old.key):
            return None
        # Altering the kind keeps its fallbacks, which would otherwise all be found again whenever
        # a host is added.
        if old and new and is_first and (new.size, new.particulars) == (old.size, old.particulars):
            if self._by_key.get(old.key) is old:
                del self._by_key[old.key]
            lost = np.flatnonzero(old.suitable & ~new.suitable).tolist()
            old.suit(new.suitable, self._cache.fleet.name_rank)
            self._by_key.setdefault(old.key, old)
            return Revision(old, [self._cache.fleet.nodes[row] for row in lost], has_split=False)
        self.by_description[key] = new and self._by_key.setdefault(new.key, new)
        return Revision(old, [], has_split=True)

    def _kind_of(self, sample: Sample, now: float) -> Kind | None:
        if kind := self._judge_sample(sample, now):
            kind.home_pools = sample.home_pools
            kind.suit(kind.suitable, self._cache.fleet.name_rank)
            self._all.add(kind)
        return kind

    def _judge_sample(self, sample: Sample, now: float) -> Kind | None:
        engine, node, fleet = self._judge.engine, sample.node, self._cache.fleet
        try:
            request = self._request(sample)
        except InvalidRequest:
            return None
        if not self._may_be_evacuated(sample, request):
            return Kind(request, fleet.mask_of(()))
        try:
            search = engine.search(Draft(self._cache, now), request)
            search.candidates &= nodes_like(search, read_machine(node))
            return _judged(search, engine, node)
        except NoValidHost:
            return Kind(request, fleet.mask_of(()))
        except PluginFailed:  # One odd instance must not keep all others from booting.
            return None

    def _request(self, sample: Sample) -> Request:
        """Returns the request with which the instance would be evacuated, but for its groups."""
        given = sample.description
        spec = self._judge.read_request(given) if isinstance(given, Instance) else given
        request = Request.of(lasting_part(spec), _ANY_UUID)
        request = with_rule_hints(request, self._cache.groups.among(sample.rule_ids))
        return replace(request, destination=Destination(cell_uuid=sample.node.cell_uuid))

    def _may_be_evacuated(self, sample: Sample, request: Request) -> bool:
        """A server's state does not count here, as it changes, and an operator can reset it."""
        listed = sample.description if isinstance(sample.description, Instance) else Instance()
        features = features_of(listed, request, sample.node)
        is_refused = any(keeps_from_evacuation(x, self._judge.may_read_keys) for x in features)
        return not (is_refused or listed.mobility.tied_to_host or sample.node.is_bare_metal)


def lasting_part(spec: Spec) -> Spec:
    """Returns what a request says about any later node of its instance, its groups aside."""
    return Spec(
        flavor=spec.flavor,
        demand=spec.demand,
        granular=spec.granular,
        hardware=spec.hardware,
        image=spec.image,
        project_id=spec.project_id,
        availability_zone=spec.availability_zone,
        hints={name: each for name, each in spec.hints.items() if name not in _PASSING_HINTS},
        is_bfv=spec.is_bfv,
        metadata=spec.metadata,
        system_metadata=spec.system_metadata,
    )


def _judged(search: Search, engine: Engine, home: HostState) -> Kind:
    """Returns the kind of the search's request, which runs on `home`."""
    request, filters = search.request, engine.filters
    steps = [*always_on.checks_for(request, filters), *applicable(filters, request)]
    # As in a plan, a guest cannot start without its cells, even if the filter is not enabled.
    numa = NUMATopologyFilter(cfg.ConfigOpts())
    if home.report.hardware.cells and numa.applies(request) and not _any_of(steps, type(numa)):
        steps.append(numa)
    live = []
    for step in steps:
        if isinstance(step, ResourceFilter):
            usage = step.resource_usage(search.fleet)
            search.candidates &= np.minimum(usage.limit, usage.max_unit) >= step.amounts(search)
        elif isinstance(step, TraitCheck):
            search.candidates &= step.nodes_with_the_traits(search)
        elif isinstance(step, _SKIPPED_STEPS):
            continue
        elif not step.once_per_request and step.has_exact_capacity(request):
            live.append(step)
        elif search.candidates.any():
            search.candidates = passing(step, search).copy()
    hardware = request.hardware if _any_of(live, _HARDWARE_STEPS) else None
    if hardware:
        search.candidates &= _nodes_with_hardware(search, hardware)
    search.memo.clear()

    particulars: list[object] = [request.granular] if request.spans_providers else []
    if _any_of(steps, RuleFilter) or not all(
        isinstance(step, (*_HARDWARE_STEPS, ProviderCheck)) for step in live
    ):
        particulars += request.flavor, request.hints, request.project_id, request.availability_zone
    return Kind(request, search.candidates, hardware, tuple(live), repr(particulars))


def _any_of(steps: list[Filter], classes: type | tuple[type, ...]) -> bool:
    return any(isinstance(step, classes) for step in steps)


def _nodes_with_hardware(search: Search, demand: HardwareDemand) -> Mask:
    """Returns the nodes that would have the cells and the devices, if they were empty."""
    fleet, nodes = search.fleet, search.candidates
    if demand.topology:
        guest = HardwareDemand(demand.topology)
        by_cells = fleet.categories(_empty_cells, _empty_cells, Change.HARDWARE)
        nodes = nodes & by_cells.judge(guest, lambda x: consume(x[0], guest, x[1]) is not None)
    for wanted in demand.pci:
        by_devices = fleet.categories(_devices, _devices, Change.USAGE)
        nodes = nodes & by_devices.judge(wanted, functools.partial(_has_devices, wanted))
    return nodes


def _empty_cells(node: HostState) -> tuple[HostHardware, FitRules]:
    return without_guests(node.report.hardware), node.fit_rules


def _devices(node: HostState) -> _Devices:
    """A report has only the devices that are free, so its instances tell of the others."""
    specs = (each.shape.spec for each in node.listed.values() if each.shape)
    in_use = (x for spec in specs if spec and spec.hardware for x in spec.hardware.pci)
    return node.report.hardware.pools, tuple(in_use)


def _has_devices(wanted: PciRequest, devices: _Devices) -> bool:
    pools, in_use = devices
    free = [pool.count for pool in pools if serves(pool.properties, wanted.specs)]
    taken = (each.count for each in in_use if free or each.specs == wanted.specs)
    return sum(free) + sum(taken) >= wanted.count
