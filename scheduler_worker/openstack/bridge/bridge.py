"""Joins the cells' part of each report to Placement's, and publishes what has changed."""

import contextlib
import logging
import queue
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import nova.context
from nova import objects
from oslo_config import cfg

from scheduler_worker.client import Publisher
from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.bridge.cell import Cell, CellNews, Report
from scheduler_worker.openstack.bridge.duties import Duties
from scheduler_worker.openstack.bridge.providers import Providers
from scheduler_worker.openstack.bridge.routine import Routine
from scheduler_worker.openstack.bridge.trees import Trees
from scheduler_worker.openstack.placement import Placement

LOG = logging.getLogger(__name__)

# So many unchanged reports go out within `stale_after`, and all but one may be lost.
HEARTBEATS = 3
_USAGE = ("instances", "vcpus_used", "memory_mb_used", "local_gb_used")


@dataclass
class _KnownCell:
    reader: Routine
    as_of: float = 0.0
    unread: frozenset[str] = frozenset()
    heard_at: float = field(default_factory=time.monotonic)
    is_silent: bool = False
    is_disabled: bool = False


@dataclass
class _Node:
    report: Report
    read_at: float = 0.0
    # Never goes back, or the workers would drop the report as outdated.
    timestamp: float = 0.0


class Bridge:
    def __init__(self, conf: cfg.ConfigOpts, publisher: Publisher) -> None:
        self._options = options = conf.nova_bridge
        self._publisher = publisher
        self._name = f"nova-bridge.{conf.host}"
        self._is_listening = False
        self._heartbeat_interval = conf.host_cache.stale_after / HEARTBEATS
        self._trees = Trees(
            Providers(Placement(conf)), options.poll_interval, options.audit_interval
        )
        # None asks for everything to be published.
        self._inbox: queue.SimpleQueue[CellNews | None] = queue.SimpleQueue()
        self._cells: dict[str, _KnownCell] = {}
        self._nodes: dict[NodeKey, _Node] = {}
        self._key_of: dict[str, NodeKey] = {}
        self._changed: set[NodeKey] = set()
        self._removed: set[NodeKey] = set()
        self._next_cell_listing = self._next_heartbeat = self._next_aggregates = 0.0

    def start(self) -> None:
        Routine("publish the cloud's state", self._step).start()
        # Apart, because the service record may live in the database of a dead cell.
        Routine("do nova-scheduler's duties", Duties().perform).start()

    def _step(self) -> float:
        """What fails is kept, and tried again by the next step."""
        if not self._is_listening:
            self._publisher.on_resync(lambda: self._inbox.put(None), name=self._name)
            self._is_listening = True
        if time.monotonic() >= self._next_cell_listing:
            self._list_cells()
            self._next_cell_listing = time.monotonic() + self._options.poll_interval
        self._hear(wait=0 if self._trees.has_backlog else self._options.poll_interval)
        self._notice_silence()
        self._changed.update(self._key_of[uuid] for uuid in self._trees.update())
        now = time.monotonic()
        if now >= self._next_heartbeat:
            self._changed.update(self._nodes)
            self._next_heartbeat = now + self._heartbeat_interval
        # First, so that a new worker does not take any host for one that is in no aggregate.
        if now >= self._next_aggregates:
            self._publish_aggregates()
            self._next_aggregates = now + self._heartbeat_interval
        self._publish_nodes()
        return 0

    # Cells

    def _list_cells(self) -> None:
        found = objects.CellMappingList.get_all(nova.context.get_admin_context())
        mappings = {mapping.uuid: mapping for mapping in found if not mapping.is_cell0()}
        for uuid in self._cells.keys() - mappings.keys():
            self._cells.pop(uuid).reader.stop()
            for key in self._nodes_in(uuid):
                self._remove(key)
        for uuid, mapping in mappings.items():
            if uuid not in self._cells:
                LOG.info("Following cell %s", mapping.identity)
                cell = Cell(mapping, self._options, self._inbox.put)
                self._cells[uuid] = _KnownCell(Routine(f"read cell {mapping.identity}", cell.poll))
                self._cells[uuid].reader.start()
            if self._cells[uuid].is_disabled != mapping.disabled:
                self._cells[uuid].is_disabled = mapping.disabled
                self._changed.update(self._nodes_in(uuid))

    def _hear(self, wait: float) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                news, wait = self._inbox.get(timeout=wait), 0
                if news is None:
                    self._next_heartbeat = self._next_aggregates = 0.0
                elif news.cell_uuid in self._cells:
                    self._absorb(news)

    def _absorb(self, news: CellNews) -> None:
        cell = self._cells[news.cell_uuid]
        cell.as_of, cell.unread, cell.heard_at = news.as_of, news.unread, time.monotonic()
        for key, report in news.nodes.items():
            known = self._nodes.get(key)
            if report is not None:
                self._update(key, report, news.as_of)
            elif known is None or known.report["cell_uuid"] == news.cell_uuid:
                self._remove(key)

    def _notice_silence(self) -> None:
        for uuid, cell in self._cells.items():
            is_silent = time.monotonic() - cell.heard_at > self._options.cell_timeout
            if is_silent != cell.is_silent:
                LOG.warning("Cell %s %s", uuid, "does not answer" if is_silent else "answers again")
                cell.is_silent = is_silent
                self._changed.update(self._nodes_in(uuid))

    # Nodes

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

    def _remove(self, key: NodeKey) -> None:
        if node := self._nodes.pop(key, None):
            del self._key_of[node.report["uuid"]]
            self._trees.forget(node.report["uuid"])
        self._changed.discard(key)
        self._removed.add(key)

    # Publishing

    def _publish_nodes(self) -> None:
        if self._removed:
            self._publisher.remove_nodes(self._removed)
            self._removed.clear()
        reports = [report for key in self._changed if (report := self._report(self._nodes[key]))]
        if reports:
            self._publisher.publish(reports)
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
        report["cell_disabled"] = cell.is_disabled
        if cell.is_silent:
            report |= {"enabled": False, "disabled_reason": "its cell's database does not answer"}
        else:
            cell_as_of = node.read_at if report["host"] in cell.unread else cell.as_of
            # As old as its older part, so that of two bridges the better informed one wins.
            node.timestamp = max(node.timestamp, min(cell_as_of, placement_as_of))
        return report | {"timestamp": datetime.fromtimestamp(node.timestamp, UTC).isoformat()}

    def _publish_aggregates(self) -> None:
        """nova-api tells the workers of each change itself. This mends what they have missed."""
        taken_at = datetime.now(UTC)
        aggregates = objects.AggregateList.get_all(nova.context.get_admin_context())
        self._publisher.sync_aggregates(map(_aggregate, aggregates), taken_at)


def _aggregate(aggregate: Any) -> dict[str, Any]:
    return {name: getattr(aggregate, name) for name in ("id", "uuid", "name", "hosts", "metadata")}
