"""Combines what the cells and Placement say about each node, and publishes what has changed."""

import contextlib
import functools
import logging
import queue
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from oslo_config import cfg

from scheduler_worker.client import InvalidRequest
from scheduler_worker.model.bridge import Heartbeat
from scheduler_worker.model.report import FLAT_FIGURES
from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.bridge import queries
from scheduler_worker.openstack.bridge.cell import CellReader, CellUpdate, Report
from scheduler_worker.openstack.bridge.databases import Databases
from scheduler_worker.openstack.bridge.deleted_groups import GroupWatch
from scheduler_worker.openstack.bridge.load import LoadReader
from scheduler_worker.openstack.bridge.periodic import PeriodicTask
from scheduler_worker.openstack.bridge.provider_cache import ProviderCache
from scheduler_worker.openstack.bridge.publisher import BridgePublisher, RefreshRequest
from scheduler_worker.openstack.bridge.refresh import RefreshTracker
from scheduler_worker.openstack.bridge.servicegroup import ServiceGroup
from scheduler_worker.openstack.placement.api import Placement
from scheduler_worker.state.fleet.state import ZONE_KEY

LOG = logging.getLogger(__name__)

# Every report is republished this many times within `stale_after`, even if it is unchanged. A
# worker needs to receive only one of them to keep the host.
REPORTS_PER_STALE_PERIOD = 3
# A beat is the bridge's own heartbeat. It also names silent cells and answers refresh requests.
BEAT_SECONDS = 1.0
POLLS_PER_AGGREGATE_READING = 5
_LOADING_WAIT_SECONDS = 0.02
# When one of these fields of a report changes, the node's allocations are read again.
_USAGE = ("instances", "vcpus_used", "memory_mb_used", "local_gb_used")


class _Resync:
    """A worker has asked for every node and aggregate to be published again."""


@dataclass
class _KnownCell:
    reader: CellReader
    task: PeriodicTask
    # These two are from the reader's latest `CellUpdate`.
    as_of: float = 0.0
    unread: frozenset[str] = frozenset()
    updated_at: float = field(default_factory=time.monotonic)
    # A cell is silent if its reader has delivered nothing for `cell_timeout` seconds.
    is_silent: bool = False

    @property
    def is_settled(self) -> bool:
        """Whether its hosts have all been read, or it is no use waiting for them."""
        return (bool(self.as_of) and not self.unread) or self.is_silent or self.task.is_failing


@dataclass
class _Node:
    report: Report
    read_at: float = 0.0
    # The published timestamp never decreases, or the workers would drop the report as outdated.
    timestamp: float = 0.0


class Bridge:
    """Keeps the latest report of every node. Only two methods, which say so, are thread-safe."""

    def __init__(
        self,
        conf: cfg.ConfigOpts,
        databases: Databases,
        servicegroup: ServiceGroup,
        publisher: BridgePublisher,
        on_beat: Callable[[Heartbeat], None],
        load: LoadReader | None = None,
    ) -> None:
        self._load_reader = load
        self._databases = databases
        self._new_reader = functools.partial(CellReader, conf, databases, servicegroup)
        self._options = options = conf.nova_bridge
        self._publisher = publisher
        self._on_beat = on_beat
        self.name = f"nova-bridge.{conf.host}"
        self._id = publisher.id
        self._listens_for_resyncs = self._listens_for_refreshes = False
        self._republish_interval = conf.host_cache.stale_after / REPORTS_PER_STALE_PERIOD
        self._provider_cache = ProviderCache(
            Placement(conf), options.poll_interval, options.audit_interval
        )
        # Other threads hand their news to `step` through this queue.
        self._inbox: queue.SimpleQueue[CellUpdate | RefreshRequest | _Resync] = queue.SimpleQueue()
        self._refreshes = RefreshTracker()
        self._group_watch = GroupWatch(databases.api)
        self._aggregates: list[dict[str, Any]] | None = None
        self._zone_of: dict[str, str] = {}
        self._cells: dict[str, _KnownCell] = {}
        self._nodes: dict[NodeKey, _Node] = {}
        self._key_of: dict[str, NodeKey] = {}
        self._changed: set[NodeKey] = set()
        self._removed: set[NodeKey] = set()
        # A report is no newer than the last scan of Placement, even if its cell's part has changed
        # since. Workers may have dropped these nodes' reports for another bridge's newer ones, so a
        # refresh publishes them again.
        self._maybe_dropped: set[NodeKey] = set()
        self._next_cell_listing = self._next_republish = self._next_aggregates = 0.0
        self._next_beat = 0.0
        self._is_loaded = False
        # A worker that has just started has no load, and takes none for a node that it lacks.
        self._is_load_awaited = True

    def step(self) -> float:
        """Takes in what has changed, and publishes it. Returns 0, as it does its own waiting.

        If a step raises, the work that it did not finish is kept for the next one.
        """
        self._start_listening()
        refreshes = self._refreshes
        if refreshes.due_in == 0:
            self._begin_refresh()
        elif time.monotonic() >= self._next_cell_listing:
            self._list_cells()
            self._notice_deleted_groups()
        wait = min(self._options.poll_interval, BEAT_SECONDS, refreshes.due_in)
        if not self._is_loaded:
            wait = _LOADING_WAIT_SECONDS
        elif self._provider_cache.has_backlog:
            wait = 0
        self._read_inbox(wait)
        self._check_cell_timeouts()
        # The beat precedes the first report, so that workers know that a bridge is running.
        if time.monotonic() >= self._next_beat:
            self._beat()
        if refreshes.finish_cell_phase(
            uuid for uuid, cell in self._cells.items() if not cell.is_silent
        ):
            self._provider_cache.refresh()
        if self._is_loaded:
            self._changed.update(self._key_of[uuid] for uuid in self._provider_cache.update())
        elif not self._load():
            return 0
        now = time.monotonic()
        # A round publishes every node and aggregate, changed or not.
        if is_round := now >= self._next_republish:
            self._changed.update(self._nodes)
            self._maybe_dropped.clear()
            self._aggregates, self._next_aggregates = None, 0.0
        # Aggregates go out before nodes, so that a new worker sees no host without its aggregates.
        if now >= self._next_aggregates:
            self._publish_aggregates()
            self._next_aggregates = now + POLLS_PER_AGGREGATE_READING * self._options.poll_interval
        is_refreshed = refreshes.cells_are_read and self._provider_cache.is_refreshed
        if is_refreshed:
            self._changed |= self._maybe_dropped & self._nodes.keys()
            self._maybe_dropped.clear()
        self._publish_nodes()
        if is_round:
            self._beat(ends_round=True)
            self._next_republish = now + self._republish_interval
            if self._load_reader and self._is_load_awaited:
                self._is_load_awaited = False
                self._load_reader.read_soon(self._reports)
        if is_refreshed:
            self._beat(refreshes.finish())
        return 0

    def _load(self) -> bool:
        """Does a portion of the first reading, and returns whether that is complete.

        No node is published until then, so that no worker chooses from a part of the cloud.
        """
        if self._aggregates is None:
            self._publish_aggregates()
        if self._provider_cache.load() and all(cell.is_settled for cell in self._cells.values()):
            LOG.info("Publishing %d nodes. Their detail in Placement follows", len(self._nodes))
            self._is_loaded = True
        return self._is_loaded

    def _start_listening(self) -> None:
        """Starts whichever listener is not yet running. Either fails while the broker is down."""
        if not self._listens_for_resyncs:
            self._publisher.on_resync(self._request_resync, name=self.name)
            self._listens_for_resyncs = True
        if not self._listens_for_refreshes:
            self._publisher.on_refresh_request(self._inbox.put, self.name)
            self._listens_for_refreshes = True

    def _request_resync(self) -> None:
        self._inbox.put(_Resync())

    def _begin_refresh(self) -> None:
        self._list_cells()
        self._notice_deleted_groups()
        self._refreshes.begin()
        self._next_aggregates = 0.0
        for cell in self._cells.values():
            cell.task.wake()

    def _beat(self, answers: dict[str, float] | None = None, ends_round: bool = False) -> None:
        silent_cells = frozenset(
            uuid
            for uuid, cell in self._cells.items()
            if cell.is_silent and not cell.reader.mapping.disabled
        )
        interval = max(BEAT_SECONDS, self._provider_cache.scan_seconds)
        load_fault = self._load_reader.fault if self._load_reader else None
        beat = Heartbeat(interval, silent_cells, answers or {}, self._id, ends_round, load_fault)
        self._publisher.beat(beat)
        self._on_beat(beat)
        self._next_beat = time.monotonic() + BEAT_SECONDS

    # Cells

    def _list_cells(self) -> None:
        """Starts a reader for each new cell, and forgets the cells that have been deleted."""
        mappings = {mapping.uuid: mapping for mapping in self._databases.cells()}
        for uuid in self._cells.keys() - mappings.keys():
            self._cells.pop(uuid).task.stop()
            for key in self._nodes_in(uuid):
                self._remove(key)
        for uuid, mapping in mappings.items():
            if uuid not in self._cells:
                LOG.info("Following %s", mapping)
                reader = self._new_reader(mapping, self._inbox.put)
                self._cells[uuid] = _KnownCell(reader, PeriodicTask(f"read {mapping}", reader.poll))
                self._cells[uuid].task.start()
            elif self._cells[uuid].reader.mapping != mapping:
                self._cells[uuid].reader.remap(mapping)
                self._changed.update(self._nodes_in(uuid))
        self._next_cell_listing = time.monotonic() + self._options.poll_interval

    def _notice_deleted_groups(self) -> None:
        for report in self._group_watch.outdated_among(x.report for x in self._nodes.values()):
            self._cells[report["cell_uuid"]].reader.read_again(report["host"])

    def _read_inbox(self, wait: float) -> None:
        """Handles everything in the inbox, waiting up to `wait` seconds if it is empty."""
        with contextlib.suppress(queue.Empty):
            while True:
                update, wait = self._inbox.get(timeout=wait), 0
                if isinstance(update, _Resync):
                    self._next_republish = self._next_beat = 0.0
                    self._is_load_awaited = True
                elif isinstance(update, RefreshRequest):
                    self._refreshes.add_request(update)
                elif update.cell_uuid in self._cells:
                    self._apply_cell_update(update)

    def _apply_cell_update(self, update: CellUpdate) -> None:
        cell = self._cells[update.cell_uuid]
        cell.as_of, cell.unread, cell.updated_at = update.as_of, update.unread, time.monotonic()
        self._refreshes.note_cell_update(update)
        for key, report in update.nodes.items():
            known = self._nodes.get(key)
            if report is not None:
                self._update(key, report, update.as_of)
            elif known is None or known.report["cell_uuid"] == update.cell_uuid:
                self._remove(key)

    def _check_cell_timeouts(self) -> None:
        for uuid, cell in self._cells.items():
            is_silent = time.monotonic() - cell.updated_at > self._options.cell_timeout
            if is_silent != cell.is_silent:
                LOG.warning("Cell %s %s", uuid, "does not answer" if is_silent else "answers again")
                cell.is_silent = is_silent
                self._changed.update(self._nodes_in(uuid))

    # Nodes

    def key_of(self, uuid: str) -> NodeKey | None:
        """Returns the host and node names of the node with this UUID. Any thread may call this."""
        return self._key_of.get(uuid)

    def _reports(self) -> list[Report]:
        """Returns the cell's part of each node's report. Any thread may call this."""
        return [node.report for node in self._nodes.copy().values() if node.report]

    def _nodes_in(self, cell_uuid: str) -> list[NodeKey]:
        return [key for key, node in self._nodes.items() if node.report["cell_uuid"] == cell_uuid]

    def _update(self, key: NodeKey, report: Report, read_at: float) -> None:
        uuid = report["uuid"]
        # A bare-metal node keeps its UUID when it moves to another host, and a reinstalled host
        # keeps its name under a new UUID. Either way the old node is removed.
        if self._key_of.get(uuid, key) != key:
            self._remove(self._key_of[uuid])
        if key in self._nodes and self._nodes[key].report["uuid"] != uuid:
            self._remove(key)

        node = self._nodes.setdefault(key, _Node({}))
        if not node.report or any(node.report.get(name) != report.get(name) for name in _USAGE):
            instances = {entry["uuid"] for entry in report["instances"]}
            totals = {name: report.get(flat, 0) for name, flat in FLAT_FIGURES.items()}
            self._provider_cache.follow(uuid, instances, totals)
        node.report, node.read_at, self._key_of[uuid] = report, read_at, key
        self._removed.discard(key)
        self._changed.add(key)
        self._maybe_dropped.add(key)

    def _remove(self, key: NodeKey) -> None:
        if node := self._nodes.pop(key, None):
            del self._key_of[node.report["uuid"]]
            self._provider_cache.forget(node.report["uuid"])
        self._changed.discard(key)
        self._removed.add(key)

    # Publishing

    def _publish_nodes(self) -> None:
        if self._removed:
            _send(self._publisher.remove_nodes, self._removed)
            self._removed.clear()
        reports = [report for key in self._changed if (report := self._report(self._nodes[key]))]
        if reports:
            _send(self._publisher.publish, reports)
            LOG.debug("Published %d of %d nodes", len(reports), len(self._nodes))
        self._changed.clear()

    def _report(self, node: _Node) -> Report | None:
        """Returns the node's whole report, or None until Placement's part has been read."""
        described = self._provider_cache.describe(node.report["uuid"])
        if described is None:
            return None
        placement, placement_as_of = described
        cell = self._cells[node.report["cell_uuid"]]
        report = node.report | placement
        report["traits"] = [*placement["traits"], *node.report["traits"]]
        zones = (self._zone_of.get(uuid) for uuid in placement["placement_aggregates"])
        report["placement_zones"] = sorted(filter(None, zones))
        report["cell_disabled"] = cell.reader.mapping.disabled
        if cell.is_silent:
            report |= {"outage": "stale", "disabled_reason": "its cell's database does not answer"}
        else:
            cell_as_of = node.read_at if report["host"] in cell.unread else cell.as_of
            # A report takes the time of its older part, so that workers prefer the better informed
            # of two bridges.
            node.timestamp = max(node.timestamp, min(cell_as_of, placement_as_of))
        return report | {"timestamp": datetime.fromtimestamp(node.timestamp, UTC).isoformat()}

    def _publish_aggregates(self) -> None:
        """Publishes all the aggregates if they have changed.

        nova-api tells the workers of each change itself, so this only repairs what they missed.
        """
        taken_at = datetime.now(UTC)
        with self._databases.api.connect() as api:
            aggregates = queries.aggregates(api)
        self._provider_cache.watch(each["uuid"] for each in aggregates)
        if aggregates != self._aggregates:
            _send(self._publisher.sync_aggregates, aggregates, taken_at)
            self._aggregates = aggregates
        zone_of = {x["uuid"]: zone for x in aggregates if (zone := x["metadata"].get(ZONE_KEY))}
        if zone_of != self._zone_of:
            self._zone_of = zone_of
            self._changed.update(self._nodes)


def _send(cast: Callable[..., None], *arguments: object) -> None:
    try:
        cast(*arguments)
    except InvalidRequest as fault:  # The valid part of the batch has been sent.
        LOG.warning("%s", fault)
