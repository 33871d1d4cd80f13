"""A worker's two chores. Each has a thread, so a dead database does not hold up the bus."""

import contextlib
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import oslo_messaging
from oslo_config import cfg

from scheduler_worker.ledger import LedgerUnavailable
from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.rpc.listener import Listener
from scheduler_worker.rpc.warnings import Throttle
from scheduler_worker.service.peers import ANNOUNCE_SECONDS, Peer, Peers
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.service.warmup import StaleWatch, Warmup

LOG = logging.getLogger(__name__)

_ROUND_SECONDS = 1.0
# Until calls are taken, every moment counts.
_WARMUP_ROUND_SECONDS = 0.05


class Chore(ABC):
    def __init__(self) -> None:
        self._throttle = Throttle()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=type(self).__name__, daemon=True)

    @abstractmethod
    def _do_round(self) -> float:
        """Returns the seconds until the next round."""

    @abstractmethod
    def _finish(self) -> None: ...

    def start(self) -> None:
        self._thread.start()

    def stop(self, timeout: float) -> None:
        """A server that has gone is not waited for longer than `timeout`."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _run(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            try:
                pause = self._do_round()
            except Exception as error:
                self._throttle.warn("round", "Housekeeping failed", cause=error)
                pause = _ROUND_SECONDS
        self._finish()


class LedgerChore(Chore):
    """Keeps the cache and the ledger in step between calls."""

    def __init__(self, scheduler: Scheduler, timeout: float, close: Callable[[], None]) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._close = close
        # A round waits for the worker's own lock, and then for the database.
        self._longest_round = 2 * (timeout + _ROUND_SECONDS)
        self._round_ended_at = time.monotonic()
        self._fault: str | None = None

    def start(self) -> None:
        self._round_ended_at = time.monotonic()
        super().start()

    def problems(self) -> list[str]:
        if self._fault:
            return [self._fault]
        is_hanging = time.monotonic() - self._round_ended_at > self._longest_round
        return ["The ledger is not answering."] if is_hanging else []

    def has_tried(self) -> bool:
        return self._scheduler.ledger.id is not None or bool(self.problems())

    def _do_round(self) -> float:
        try:
            self._scheduler.sync()
            self._fault = None
        except SchedulerUnavailable as error:
            if isinstance(error, LedgerUnavailable) and error.detail:
                self._throttle.warn(error.detail, "The database says: %s", error.detail)
            self._fault = str(error)
        self._round_ended_at = time.monotonic()
        return _ROUND_SECONDS

    def _finish(self) -> None:
        with contextlib.suppress(SchedulerUnavailable):
            self._scheduler.sync()
        self._close()


class BusChore(Chore):
    """Asks for reports, opens the listeners to calls once they are in, and greets the peers."""

    def __init__(
        self,
        conf: cfg.ConfigOpts,
        transport: Any,
        listeners: Sequence[Listener],
        peers: Peers,
        describe: Callable[[], Peer],
        may_begin: Callable[[], bool],
    ) -> None:
        super().__init__()
        self.conf = conf
        self._transport = transport
        self._client = oslo_messaging.get_rpc_client(transport, oslo_messaging.Target())
        self._listeners = listeners
        self._peers = peers
        self._describe = describe
        self._may_begin = may_begin
        self._connections = [0] * len(listeners)
        self._warmup: Warmup | None = None
        self._stale_watch = StaleWatch()
        # As of the last round in which calls were taken.
        self._hosts_up = 0
        self._announced: Peer | None = None
        self._announce_at = 0.0
        self._logged_problems: set[str] = set()

    def _do_round(self) -> float:
        if not self._may_begin():
            return _WARMUP_ROUND_SECONDS
        worker = self._describe()
        if all(listener.is_consuming for listener in self._listeners):
            self._announce(worker)
            self._keep_warm(worker.hosts_up, worker.status["hosts"] - worker.hosts_up)
        if self._announced:
            self._log_changes(set(worker.problems))
        takes_calls = all(listener.takes_calls for listener in self._listeners)
        return _ROUND_SECONDS if takes_calls else _WARMUP_ROUND_SECONDS

    def _finish(self) -> None:
        if self._announced:
            self._tell_peers("leave", name=self._announced.name)
        with contextlib.suppress(Exception):
            self._transport.cleanup()

    def _keep_warm(self, hosts_up: int, hosts_down: int) -> None:
        now, options = time.monotonic(), self.conf.host_cache
        connections = [listener.connections for listener in self._listeners]
        if connections != self._connections:
            self._connections, self._warmup = connections, Warmup(options.warmup_time, now)
        if self._warmup is None:
            self._hosts_up = hosts_up
            if self._stale_watch.should_ask(hosts_down, options.stale_after, now):
                self._ask_for_reports()
            return
        expected = max([self._hosts_up, *(peer.hosts_up for peer in self._peers.current())])
        is_over = self._warmup.is_over(hosts_up, expected, now)
        if self._warmup.should_ask(now):
            self._ask_for_reports()
        if is_over:
            LOG.info("Taking calls, with %d hosts up", hosts_up)
            self._warmup = None
            for listener, connection in zip(self._listeners, connections, strict=True):
                listener.admit(connection)

    def _ask_for_reports(self) -> None:
        for topic in self.conf.host_cache.resync_topics:
            self._fanout("publish_service_capabilities", {}, topic=topic, version="2.0")

    def _announce(self, worker: Peer) -> None:
        now = time.monotonic()
        has_new_ledger = self._announced and self._announced.ledger_id != worker.ledger_id
        if now >= self._announce_at or has_new_ledger or self._peers.has_newcomer:
            self._announced, self._announce_at = worker, now + ANNOUNCE_SECONDS
            self._peers.has_newcomer = False
            self._tell_peers("announce", worker=msgspec.to_builtins(worker))

    def _tell_peers(self, method: str, **arguments: Any) -> None:
        self._fanout(method, arguments, topic=self._peers.topic, namespace="peers", version="1.0")

    def _fanout(self, method: str, arguments: dict[str, Any], **target: str) -> None:
        try:
            # A pooled connection finds out only now that the broker was restarted.
            self._client.prepare(fanout=True, retry=2, **target).cast({}, method, **arguments)
        except Exception as error:
            self._throttle.warn(method, "Could not send %s: %s", method, error)

    def _log_changes(self, problems: set[str]) -> None:
        for problem in sorted(problems - self._logged_problems):
            LOG.error("%s", problem)
        if self._logged_problems and not problems:
            LOG.info("Healthy again")
        self._logged_problems = problems
