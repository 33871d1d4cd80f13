"""Joins the cells' part of each report to Placement's, and publishes what has changed."""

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
from scheduler_worker.model.bridge import Beat
from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.bridge import queries
from scheduler_worker.openstack.bridge.cell import CellReader, CellUpdate, Report
from scheduler_worker.openstack.bridge.databases import Databases
from scheduler_worker.openstack.bridge.link import Link, Question
from scheduler_worker.openstack.bridge.periodic import PeriodicTask
from scheduler_worker.openstack.bridge.providers import Providers
from scheduler_worker.openstack.bridge.refresh import Refreshes
from scheduler_worker.openstack.bridge.servicegroup import ServiceGroup
from scheduler_worker.openstack.bridge.trees import Trees
from scheduler_worker.openstack.placement.api import Placement
from scheduler_worker.state.fleet.state import ZONE_KEY

LOG = logging.getLogger(__name__)

# So many unchanged reports go out within `stale_after`, and all but one may be lost.
HEARTBEATS = 3
BEAT_SECONDS = 1.0
POLLS_PER_AGGREGATE_READING = 5
_USAGE = ("instances", "vcpus_used", "memory_mb_used", "local_gb_used")


@dataclass
class _KnownCell:
    reader: CellReader
    task: PeriodicTask
    as_of: float = 0.0
    unread: frozenset[str] = frozenset()
    heard_at: float = field(default_factory=time.monotonic)
    is_silent: bool = False


@dataclass
class _Node:
    report: Report
    read_at: float = 0.0
    # Never goes back, or the workers would drop the report as outdated.
    timestamp: float = 0.0


class Bridge:
    def __init__(
        self,
        conf: cfg.ConfigOpts,
        databases: Databases,
        servicegroup: ServiceGroup,
        publisher: Link,
    ) -> None:
        self._databases = databases
        self._new_reader = functools.partial(CellReader, conf, databases, servicegroup)
        self._options = options = conf.nova_bridge
        self._publisher = publisher
        self._name = f"nova-bridge.{conf.host}"
        self._listeners_to_start = [
            lambda: publisher.on_question(self._inbox.put, self._name),
            lambda: publisher.on_resync(lambda: self._inbox.put(None), name=self._name),
        ]
        self._heartbeat_interval = conf.host_cache.stale_after / HEARTBEATS
        self._trees = Trees(
            Providers(Placement(conf)), options.poll_interval, options.audit_interval
        )
        # None asks for everything to be published.
        self._inbox: queue.SimpleQueue[CellUpdate | Question | None] = queue.SimpleQueue()
        self._refreshes = Refreshes()
        self._aggregates: list[dict[str, Any]] | None = None
        self._zone_of: dict[str, str] = {}
        self._cells: dict[str, _KnownCell] = {}
        self._nodes: dict[NodeKey, _Node] = {}
        self._key_of: dict[str, NodeKey] = {}
        self._changed: set[NodeKey] = set()
        self._removed: set[NodeKey] = set()
        # A change in a cell is dated by the last scan, so another bridge's report may outrank it.
        self._maybe_dropped: set[NodeKey] = set()
        self._next_cell_listing = self._next_heartbeat = self._next_aggregates = 0.0
        self._next_beat = 0.0

    def step(self) -> float:
        """What fails is kept, and tried again by the next step."""
        while self._listeners_to_start:
            self._listeners_to_start[-1]()
            self._listeners_to_start.pop()
        refreshes = self._refreshes
        if refreshes.due_in == 0:
            self._begin_refresh()
        elif time.monotonic() >= self._next_cell_listing:
            self._list_cells()
        wait = min(self._options.poll_interval, BEAT_SECONDS, refreshes.due_in)
        self._hear(wait=0 if self._trees.has_backlog else wait)
        self._notice_silence()
        if time.monotonic() >= self._next_beat:  # before any report, so that workers expect us
            self._beat()
        if refreshes.leave_cells(uuid for uuid, cell in self._cells.items() if not cell.is_silent):
            self._trees.refresh()
        self._changed.update(self._key_of[uuid] for uuid in self._trees.update())
        now = time.monotonic()
        if now >= self._next_heartbeat:
            self._changed.update(self._nodes)
            self._maybe_dropped.clear()
            self._aggregates, self._next_aggregates = None, 0.0
            self._next_heartbeat = now + self._heartbeat_interval
        # First, so that a new worker does not take any host for one that is in no aggregate.
        if now >= self._next_aggregates:
            self._publish_aggregates()
            self._next_aggregates = now + POLLS_PER_AGGREGATE_READING * self._options.poll_interval
        is_refreshed = refreshes.has_left_cells and self._trees.is_refreshed
        if is_refreshed:
            self._changed |= self._maybe_dropped & self._nodes.keys()
            self._maybe_dropped.clear()
        self._publish_nodes()
        if is_refreshed:
            self._beat(refreshes.finish())
        return 0

    def _begin_refresh(self) -> None:
        self._list_cells()
        self._refreshes.begin()
        self._next_aggregates = 0.0
        for cell in self._cells.values():
            cell.task.wake()

    def _beat(self, answers: dict[str, float] | None = None) -> None:
        silent_cells = frozenset(
            uuid
            for uuid, cell in self._cells.items()
            if cell.is_silent and not cell.reader.mapping.disabled
        )
        interval = max(BEAT_SECONDS, self._trees.scan_seconds)
        self._publisher.beat(Beat(interval, silent_cells, answers or {}), self._name)
        self._next_beat = time.monotonic() + BEAT_SECONDS

    # Cells

    def _list_cells(self) -> None:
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
                self._cells[uuid].reader.mapping = mapping
                self._changed.update(self._nodes_in(uuid))
        self._next_cell_listing = time.monotonic() + self._options.poll_interval

    def _hear(self, wait: float) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                update, wait = self._inbox.get(timeout=wait), 0
                if update is None:
                    self._next_heartbeat = self._next_beat = 0.0
                elif isinstance(update, Question):
                    self._refreshes.ask(update)
                elif update.cell_uuid in self._cells:
                    self._absorb(update)

    def _absorb(self, update: CellUpdate) -> None:
        cell = self._cells[update.cell_uuid]
        cell.as_of, cell.unread, cell.heard_at = update.as_of, update.unread, time.monotonic()
        self._refreshes.hear(update)
        for key, report in update.nodes.items():
            known = self._nodes.get(key)
            if report is not None:
                self._update(key, report, update.as_of)
            elif known is None or known.report["cell_uuid"] == update.cell_uuid:
                self._remove(key)

    def _notice_silence(self) -> None:
        for uuid, cell in self._cells.items():
            is_silent = time.monotonic() - cell.heard_at > self._options.cell_timeout
            if is_silent != cell.is_silent:
                LOG.warning("Cell %s %s", uuid, "does not answer" if is_silent else "answers again")
                cell.is_silent = is_silent
                self._changed.update(self._nodes_in(uuid))

    # Nodes

    def key_of(self, uuid: str) -> NodeKey | None:
        """Any thread may ask."""
        return self._key_of.get(uuid)

    def _nodes_in(self, cell_uuid: str) -> list[NodeKey]:
        return [key for key, node in self._nodes.items() if node.report["cell_uuid"] == cell_uuid]

    def _update(self, key: NodeKey, report: Report, read_at: float) -> None:
        uuid = report["uuid"]
        # A bare-metal node may move to another host, and a host may be installed anew.
        if self._key_of.get(uuid, key) != key:
            self._remove(self._key_of[uuid])
        if key in self._nodes and self._nodes[key].report["uuid"] != uuid:
            self._remove(key)

        node = self._nodes.setdefault(key, _Node({}))
        if not node.report or any(node.report.get(name) != report.get(name) for name in _USAGE):
            self._trees.follow(uuid, {entry["uuid"] for entry in report["instances"]})
        node.report, node.read_at, self._key_of[uuid] = report, read_at, key
        self._removed.discard(key)
        self._changed.add(key)
        self._maybe_dropped.add(key)

    def _remove(self, key: NodeKey) -> None:
        if node := self._nodes.pop(key, None):
            del self._key_of[node.report["uuid"]]
            self._trees.forget(node.report["uuid"])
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
        """None until Placement's part has been read."""
        described = self._trees.describe(node.report["uuid"])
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
            # As old as its older part, so that of two bridges the better informed one wins.
            node.timestamp = max(node.timestamp, min(cell_as_of, placement_as_of))
        return report | {"timestamp": datetime.fromtimestamp(node.timestamp, UTC).isoformat()}

    def _publish_aggregates(self) -> None:
        """nova-api tells the workers of each change itself. This mends what they have missed."""
        taken_at = datetime.now(UTC)
        with self._databases.api.connect() as api:
            aggregates = queries.aggregates(api)
        self._trees.watch(each["uuid"] for each in aggregates)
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
    except InvalidRequest as fault:  # the rest of the batch has gone out
        LOG.warning("%s", fault)
