"""The nodes, claims and aggregates in the cache, as operators are shown them."""

import bisect
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from scheduler_worker.bus.wire.listing import plain, write_aggregate
from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filters.where import Conditions, nodes_named, nodes_where
from scheduler_worker.model.load import Load
from scheduler_worker.model.priority import in_slices
from scheduler_worker.model.records import Aggregate, Claim
from scheduler_worker.model.value import NodeKey
from scheduler_worker.planning.failover.check import current_reserve
from scheduler_worker.planning.failover.status import reserved_on
from scheduler_worker.service.host_summary import host_summary
from scheduler_worker.service.inspector import Inspector
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.state import HostState

Key = TypeVar("Key")
Json = dict[str, Any]

# A listing that has paused for longer than this has probably been given up.
_PAUSE_SECONDS = 10.0


class _SortedKeys(Generic[Key]):
    """The order of a listing. It is kept from page to page, so that it is sorted only once.

    `keys_by_marker` runs on the owner's thread, and gives the key of every item to be listed.
    """

    def __init__(
        self, inspector: Inspector, keys_by_marker: Callable[[HostCache, float], Mapping[str, Key]]
    ) -> None:
        self._inspector = inspector
        self._keys_by_marker = keys_by_marker
        self._lock = threading.Lock()
        self._keys: Mapping[str, Key] = {}
        self._markers: list[str] = []
        self._last_marker, self._last_used = "", -math.inf

    def after(self, marker: str) -> Iterator[tuple[str, Key]]:
        """The markers that follow this one, with their keys. Some items may have gone since."""
        with self._lock:
            # A listing only moves forward, so any other marker belongs to a new one.
            if marker <= self._last_marker or time.monotonic() - self._last_used > _PAUSE_SECONDS:
                self._keys = self._inspector.look(self._keys_by_marker)
                self._markers = sorted(self._keys)
            self._last_marker, self._last_used = marker, time.monotonic()
            markers, keys = self._markers, self._keys
        later = map(markers.__getitem__, range(bisect.bisect(markers, marker), len(markers)))
        return ((each, keys[each]) for each in later)


class Listings:
    """Each item is of its own moment, and each page may come from another worker.

    `export.py` is not so.
    """

    def __init__(self, scheduler: Scheduler, inspector: Inspector) -> None:
        self._scheduler = scheduler
        self._inspector = inspector
        self._node_order = _SortedKeys(inspector, _node_keys)
        self._claim_order = _SortedKeys(inspector, _open_claim_ids)

    def nodes(self, after: str, size: int, detail: bool, where: Conditions = ()) -> list[Json]:
        """A page of the nodes whose markers sort after `after`, and that meet the conditions."""
        wanted = self._inspector.look(_keys_where, where)
        keys = (x for x in self._node_order.after(after) if wanted is None or x[1] in wanted)
        nodes = self._page(_node_rows, keys, size, detail)
        return self._redacted(nodes) if detail else nodes

    def host(self, name: str) -> list[Json]:
        """Each node of a host, in detail. `name` may also be that of a node."""
        return self._redacted(self._inspector.on_cache(_nodes_named, name))

    def open_claims(self, after: str, size: int) -> list[Json]:
        """A page of the claims that no report has confirmed."""
        self._inspector.catch_up()
        return self._page(_claim_rows, self._claim_order.after(after), size)

    def aggregates(self) -> list[Json]:
        aggregates = self._inspector.look(_aggregates)
        aggregates.sort(key=lambda each: (each.name, each.id))
        return [write_aggregate(aggregate) for aggregate in aggregates]

    def _page(
        self, rows_of: Callable[..., list[Json]], keys: Iterator[Any], size: int, *args: object
    ) -> list[Json]:
        """The owner describes a few items at a time, so that calls need not wait for all."""
        run = self._scheduler.owner.run
        rows = (row for some in in_slices(keys) for row in run(rows_of, some, *args))
        return list(itertools.islice(rows, size))

    def _redacted(self, nodes: list[Json]) -> list[Json]:
        redactor = self._scheduler.redactor()
        return [node | {"report": plain(redactor.report(node["report"]))} for node in nodes]


# The rest runs on the owner's thread.


def _node_keys(cache: HostCache, now: float) -> dict[str, NodeKey]:
    return {f"{node.host}\t{node.nodename}": node.key for node in cache.fleet.nodes}


def _open_claim_ids(cache: HostCache, now: float) -> dict[str, str]:
    return {f"{claim.instance_uuid}\t{claim.id}": claim.id for claim in cache.claims.open()}


def _keys_where(cache: HostCache, now: float, where: Conditions) -> set[NodeKey] | None:
    """Returns None if there is no condition."""
    if not where:
        return None
    nodes = itertools.compress(cache.fleet.nodes, nodes_where(cache.fleet, where).tolist())
    return {node.key for node in nodes}


def _node_rows(
    cache: HostCache, now: float, keys: list[tuple[str, NodeKey]], detail: bool
) -> list[Json]:
    view = _detail if detail else host_summary
    return [
        view(node, cache, now) | {"marker": marker}
        for marker, key in keys
        if (node := cache.fleet.get(key))
    ]


def _claim_rows(cache: HostCache, now: float, ids: list[tuple[str, str]]) -> list[Json]:
    return [
        _claim(claim, cache) | {"marker": marker}
        for marker, claim_id in ids
        if (claim := cache.claims.get(claim_id)) and not claim.is_confirmed
    ]


def _claim(claim: Claim, cache: HostCache) -> Json:
    """Its usage is among its own fields, and `groups` has the scope of each of its groups."""
    row: Json = plain(claim)
    row.pop("spec", None)
    row |= row.pop("usage", {})
    if group_ids := row.pop("group_ids", None):
        row["groups"] = {group.id: group.scope for group in cache.groups.among(group_ids)}
    return row


def _nodes_named(engine: Engine, draft: Draft, name: str) -> list[Json]:
    nodes = sorted(nodes_named(draft.cache.fleet, name), key=lambda node: node.key)
    reserve = current_reserve(engine, draft)
    return [
        _detail(node, draft.cache, draft.now)
        | ({"failover_reserve": reserved_on(reserve, node)} if reserve else {})
        for node in nodes
    ]


def _aggregates(cache: HostCache, now: float) -> list[Aggregate]:
    return list(cache.aggregates)


def _measured(load: Load, now: float) -> Json:
    """The node's last reading, even if it is too old to count, with the busiest instance first."""
    return {
        "cpu": load.cpu,
        "age": round(now - (load.measured_at or 0), 1),
        "hot_for": round(now - load.hot_since, 1) if load.hot_since else None,
        "instances": dict(sorted(load.instances.items(), key=lambda item: -item[1])),
    }


def _detail(node: HostState, cache: HostCache, now: float) -> Json:
    return host_summary(node, cache, now) | {
        "aggregates": sorted(aggregate.name for aggregate in node.aggregates),
        "host_type": node.host_type,
        "host_type_record": plain(cache.pool.record_of(node.key)),
        # `Listings` writes this, without the secrets in it, once the owner is free again.
        "report": node.own_report,
        "measured": _measured(node.load, now) if node.load else None,
        "claims": [_claim(claim, cache) for claim in cache.claims.on_node(node.key)],
        "held": cache.holds.amounts_of(cache.slots.charged_to(node.key)),
    }
