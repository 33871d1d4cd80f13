"""A worker's periodic tasks. Each has a thread, so a dead database does not hold up the bus."""

import contextlib
import functools
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import msgspec
from oslo_config import cfg
from oslo_messaging import MessagingException

from scheduler_worker.bus.rpc.server import Server
from scheduler_worker.bus.rpc.transport import fanout
from scheduler_worker.cmd.worker.admission import Admission
from scheduler_worker.cmd.worker.peers import ANNOUNCE_SECONDS, Peer, Peers
from scheduler_worker.cmd.worker.warmup import QUIET_SECONDS, StaleWatch, Warmup
from scheduler_worker.model.bridge import outcome_topic
from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.throttle import Throttle
from scheduler_worker.service.history.recorder import History
from scheduler_worker.service.nova.builds import settle_overdue_claims
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.storage.ledger import LedgerUnavailable

LOG = logging.getLogger(__name__)

_ROUND_SECONDS = 1.0
# Until calls are taken, every moment counts.
_WARMUP_ROUND_SECONDS = 0.05
_BRIDGE_SECONDS = 10.0


class PeriodicTask(ABC):
    def __init__(self) -> None:
        self._throttle = Throttle()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=type(self).__name__, daemon=True)

    @abstractmethod
    def _do_round(self) -> float:
        """Returns the seconds until the next round."""

    def _finish(self) -> None:  # noqa: B027
        """Runs on its thread after the last round."""

    def start(self) -> None:
        self._thread.start()

    def stop(self, timeout: float) -> bool:
        """Says whether it has. A server that has gone is not waited for longer than `timeout`."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            try:
                pause = self._do_round()
            except Exception as error:
                self._throttle.warn("round", "Housekeeping failed", cause=error)
                pause = _ROUND_SECONDS
        self._finish()


class LedgerTask(PeriodicTask):
    """Keeps the cache and the ledger in step between calls."""

    def __init__(self, scheduler: Scheduler, timeout: float, close: Callable[[], None]) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._close = close
        # A round waits for the connection, and then for the database.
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


class HistoryTask(PeriodicTask):
    def __init__(self, history: History) -> None:
        super().__init__()
        self._history = history

    def _do_round(self) -> float:
        self._history.keep_up()
        return _ROUND_SECONDS / 2

    def _finish(self) -> None:
        self._history.close()


class BuildsTask(PeriodicTask):
    """Asks a Nova bridge about the claims that are overdue."""

    def __init__(self, conf: cfg.ConfigOpts, client: Any, scheduler: Scheduler) -> None:
        super().__init__()
        topic = outcome_topic(conf.host_cache.report_topic)
        self._bridge = client.prepare(topic=topic, timeout=_BRIDGE_SECONDS)
        self._scheduler = scheduler

    def _do_round(self) -> float:
        try:
            settle_overdue_claims(self._scheduler, self._ask)
        except (SchedulerUnavailable, MessagingException) as error:
            self._throttle.warn("ask", "Keeping overdue claims until a bridge answers: %s", error)
        return _ROUND_SECONDS

    def _ask(self, instance_uuids: list[str]) -> dict[str, bool]:
        answer = self._bridge.call({}, "under_way", instance_uuids=instance_uuids)
        return parse(answer, dict[str, bool], "under_way")


class BusTask(PeriodicTask):
    """Asks for reports, lets calls in once they have come, and greets the peers."""

    def __init__(
        self,
        conf: cfg.ConfigOpts,
        client: Any,
        scheduler: Scheduler,
        calls: Server,
        reports: Server,
        is_warm: threading.Event,
        peers: Peers,
        admission: Admission,
        describe: Callable[[], Peer],
        may_begin: Callable[[], bool],
        rehearse: Callable[[], None],
    ) -> None:
        super().__init__()
        self.conf = conf
        self._client = client
        self._owner = scheduler.owner
        self._calls, self._reports = calls, reports
        self._is_warm = is_warm
        self._peers = peers
        self._admission = admission
        self._describe = describe
        self._may_begin = may_begin
        self._rehearse = functools.cache(rehearse)  # only the first warm-up needs it
        self._connections = 0, 0
        self._asked_on_connection = 0
        self._warmup: Warmup | None = None
        self._stale_watch = StaleWatch()
        # As of the last round in which it was warm.
        self._hosts_up: int | None = None
        self._announced: Peer | None = None
        self._announce_at = 0.0
        self._has_started = False
        self._logged_problems: set[str] = set()

    def _do_round(self) -> float:
        if not self._may_begin():
            return _WARMUP_ROUND_SECONDS
        worker, stands_by = self._describe(), bool(self._admission.standby)
        if stands_by:
            self._stand_by()
            self._announce(worker)
        elif self._reports.is_consuming:
            self._keep_warm(worker.hosts_up, worker.status["hosts"] - worker.hosts_up)
            self._announce(worker)
        elif worker.hosts_up < (self._hosts_up or 0):  # before the broker is back with calls
            self._is_warm.clear()
        # Until it has started, a topic that is not heard yet is no news.
        self._has_started |= self._hosts_up is not None or (
            stands_by and self._reports.is_consuming
        )
        if self._has_started:
            self._log_changes(set(worker.problems))
        return _ROUND_SECONDS / 2 if stands_by or self._is_warm.is_set() else _WARMUP_ROUND_SECONDS

    def _finish(self) -> None:
        if self._announced:
            self._tell_peers("leave", name=self._announced.name)

    def _stand_by(self) -> None:
        """It goes on hearing the hosts, and warms up again when it takes over."""
        self._is_warm.clear()
        self._connections = 0, 0
        if self._asked_on_connection != self._reports.connections:
            self._asked_on_connection = self._reports.connections
            self._ask_for_reports()

    def _keep_warm(self, hosts_up: int, hosts_down: int) -> None:
        now, options = time.monotonic(), self.conf.host_cache
        peers = [peer for peer in self._peers.current() if peer.takes_calls]
        expected = max(
            self._hosts_up or 0, self._owner.summary.fleet_size, *(peer.hosts_up for peer in peers)
        )
        before, self._connections = (
            self._connections,
            (self._reports.connections, self._calls.connections),
        )
        # Old hosts report on the topic of the calls, so it may be the first to bring any report.
        is_first_chance = before[1] < self._connections[1] and not hosts_up
        has_lost_casts = before[0] < self._connections[0] or 0 < before[1] < self._connections[1]
        if has_lost_casts or (is_first_chance and expected):
            self._warmup = Warmup(options.warmup_time, now)
        elif is_first_chance:
            self._ask_for_reports()
        if self._warmup is None:
            if self._stale_watch.should_ask(hosts_down, options.stale_after, now):
                self._ask_for_reports()
            self._note_fleet_size(hosts_up)
            return

        is_over = self._warmup.is_over(hosts_up, expected, now)
        if not is_over:
            self._is_warm.clear()
        if self._warmup.should_ask(now):
            self._ask_for_reports()
        if is_over and hosts_up:
            self._rehearse()
        # A worker that is alone has nobody to leave the calls to, so they wait here.
        is_alone = not peers and now - self._warmup.began_at >= QUIET_SECONDS
        if (is_over or is_alone) and not self._calls.is_started:
            self._calls.start()
        if is_over and self._connections[1]:
            LOG.info("Taking calls, with %d hosts up", hosts_up)
            self._warmup = None
            self._note_fleet_size(hosts_up)
            self._is_warm.set()

    def _note_fleet_size(self, hosts_up: int) -> None:
        if hosts_up != self._hosts_up:
            self._hosts_up = hosts_up
            self._owner.post(lambda cache, now: cache.record_fleet_size(hosts_up))

    def _ask_for_reports(self) -> None:
        for topic in self.conf.host_cache.resync_topics:
            self._fanout("publish_service_capabilities", {}, topic=topic, version="2.0")

    def _announce(self, worker: Peer) -> None:
        # A worker that waits to be admitted should hear at once that its ticket has been read.
        has_news = self._announced and self._announced.tickets != worker.tickets
        if (now := time.monotonic()) >= self._announce_at or has_news:
            self._announced, self._announce_at = worker, now + ANNOUNCE_SECONDS
            self._tell_peers("announce", worker=msgspec.to_builtins(worker))

    def _tell_peers(self, method: str, **arguments: Any) -> None:
        self._fanout(method, arguments, topic=self._peers.topic, namespace="peers", version="1.0")

    def _fanout(self, method: str, arguments: dict[str, Any], **target: str) -> None:
        try:
            # A pooled connection finds out only now that the broker was restarted.
            fanout(self._client, method, arguments, retry=2, **target)
        except Exception as error:
            self._throttle.warn(method, "Could not send %s: %s", method, error)

    def _log_changes(self, problems: set[str]) -> None:
        for problem in sorted(problems - self._logged_problems):
            LOG.error("%s", problem)
        if self._logged_problems and not problems:
            LOG.info("Healthy again")
        self._logged_problems = problems
