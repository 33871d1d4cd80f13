"""The periodic task that asks the hosts for reports, and lets calls in once enough have come."""

import functools
import logging
import threading
import time
from collections.abc import Callable

from oslo_config import cfg

from scheduler_worker.bus.rpc.server import Server
from scheduler_worker.cmd.worker.admission import Admission
from scheduler_worker.cmd.worker.casts import Casts
from scheduler_worker.cmd.worker.peers import Peer, Peers
from scheduler_worker.cmd.worker.periodic import ROUND_SECONDS, PeriodicTask
from scheduler_worker.cmd.worker.warmup import QUIET_SECONDS, StaleWatch, Warmup
from scheduler_worker.service.scheduler import Scheduler

LOG = logging.getLogger(__name__)

# Until calls are taken, every moment counts.
_WARMUP_ROUND_SECONDS = 0.05


class ReadinessTask(PeriodicTask):
    """It sets `is_warm` and starts the server of the `calls`. It also reports the worker's health.

    It does nothing until `may_begin()` is true. `describe` gives the worker's present state.
    """

    def __init__(
        self,
        conf: cfg.ConfigOpts,
        casts: Casts,
        scheduler: Scheduler,
        calls: Server,
        reports: Server,
        is_warm: threading.Event,
        peers: Peers,
        admission: Admission,
        describe: Callable[[], Peer],
        may_begin: Callable[[], bool],
        rehearse: Callable[[], None],
        has_own_bridge: bool,
    ) -> None:
        super().__init__()
        self._conf = conf
        self._casts = casts
        self._scheduler = scheduler
        self._calls, self._reports = calls, reports
        self._is_warm = is_warm
        self._peers = peers
        self._admission = admission
        self._describe = describe
        self._may_begin = may_begin
        self._rehearse = functools.cache(rehearse)  # Only the first warm-up needs it.
        self._has_own_bridge = has_own_bridge
        self._connections = 0, 0
        self._asked_on_connection = 0
        self._warmup: Warmup | None = None
        self._stale_watch = StaleWatch()
        # How many nodes were up in the last round in which the worker was warm.
        self._hosts_up: int | None = None
        self._has_started = False
        self._logged_problems: set[str] = set()

    def reconfigure(self, conf: cfg.ConfigOpts) -> None:
        self._conf = conf

    def _do_round(self) -> float:
        if not self._may_begin():
            return _WARMUP_ROUND_SECONDS
        worker, stands_by = self._describe(), bool(self._admission.standby)
        if stands_by:
            self._stand_by()
            self._casts.announce_if_due(worker)
        elif self._reports.is_consuming:
            self._keep_warm(worker.hosts_up, worker.status["hosts"] - worker.hosts_up)
            self._casts.announce_if_due(worker)
        elif worker.hosts_up < (self._hosts_up or 0):
            # Nodes went stale while the broker was away. Close before it is back with calls.
            self._is_warm.clear()
        # While the worker is starting, a topic that it does not hear yet is not worth logging.
        self._has_started |= self._hosts_up is not None or (
            stands_by and self._reports.is_consuming
        )
        if self._has_started:
            self._log_changes(set(worker.problems))
        return ROUND_SECONDS / 2 if stands_by or self._is_warm.is_set() else _WARMUP_ROUND_SECONDS

    def _finish(self) -> None:
        self._casts.say_goodbye()

    def _stand_by(self) -> None:
        """A worker that stands by goes on hearing the hosts, and warms up when it takes over."""
        self._is_warm.clear()
        self._connections = 0, 0
        if self._asked_on_connection != self._reports.connections:
            self._asked_on_connection = self._reports.connections
            self._ask_for_reports()

    def _keep_warm(self, hosts_up: int, hosts_down: int) -> None:
        now, options = time.monotonic(), self._conf.host_cache
        peers = [peer for peer in self._peers.current() if peer.takes_calls]
        expected = max(
            self._hosts_up or 0,
            self._scheduler.summary.fleet_size,
            *(peer.hosts_up for peer in peers),
        )
        before, self._connections = (
            self._connections,
            (self._reports.connections, self._calls.connections),
        )
        # Old hosts report on the topic of the calls, so it may be the first to bring any report.
        is_first_chance = before[1] < self._connections[1] and not hosts_up
        has_lost_casts = before[0] < self._connections[0] or 0 < before[1] < self._connections[1]
        has_met_bridge = self._warmup is None and self._awaits_first_round()
        if has_lost_casts or has_met_bridge or (is_first_chance and expected):
            self._warmup = Warmup(options.warmup_time, now)
        elif is_first_chance:
            self._ask_for_reports()
        if self._warmup is None:
            has_gone_stale = self._stale_watch.should_ask(hosts_down, options.stale_after, now)
            if self._scheduler.bridges.take_need_of_round() or has_gone_stale:
                self._ask_for_reports()
            self._note_fleet_size(hosts_up)
            return

        is_over = self._is_over(self._warmup, hosts_up, expected, now)
        if not is_over:
            self._is_warm.clear()
        if self._warmup.should_ask(now):
            self._ask_for_reports()
        if is_over and hosts_up:
            self._rehearse()
            # Finding every fallback takes seconds in a large fleet. Other workers can take calls.
            is_over = self._scheduler.reserve.update(ROUND_SECONDS / 2)
        # A worker that is alone has nobody to leave the calls to, so they wait here. But its own
        # bridge may wait long for Placement, and only calls in the broker outlast a restart.
        is_alone = not peers and now - self._warmup.began_at >= QUIET_SECONDS
        if (is_over or (is_alone and not self._has_own_bridge)) and not self._calls.is_started:
            self._calls.start()
        if is_over and self._connections[1]:
            hosts_up = self._scheduler.status()["hosts_up"]
            LOG.info("Taking calls, with %d hosts up", hosts_up)
            self._warmup = None
            self._note_fleet_size(hosts_up)
            self._is_warm.set()

    def _is_over(self, warmup: Warmup, hosts_up: int, expected: int, now: float) -> bool:
        """A bridge says when it has published every node, so behind Nova nothing is guessed."""
        is_over, bridges = warmup.is_over(hosts_up, expected, now), self._scheduler.bridges
        if self._awaits_first_round():
            return False
        if bridges.round_heard_at is None:
            # A bridge sends no heartbeat within a round, so in a huge cloud it may seem silent.
            return is_over and (bridges.heard_at is None or warmup.is_quiet(now))
        # Fewer nodes than expected may mean that agents have yet to report the others.
        has_all = hosts_up >= expected or warmup.is_quiet(now)
        return is_over or (has_all and bridges.round_heard_at >= warmup.began_at)

    def _awaits_first_round(self) -> bool:
        bridges = self._scheduler.bridges
        is_heard = bridges.heard_at is not None and not bridges.are_silent
        return bridges.round_heard_at is None and (self._has_own_bridge or is_heard)

    def _note_fleet_size(self, hosts_up: int) -> None:
        if hosts_up != self._hosts_up:
            self._hosts_up = hosts_up
            self._scheduler.updates.record_fleet_size(hosts_up)

    def _ask_for_reports(self) -> None:
        self._casts.ask_for_reports(self._conf.host_cache.resync_topics)

    def _log_changes(self, problems: set[str]) -> None:
        for problem in sorted(problems - self._logged_problems):
            LOG.error("%s", problem)
        if self._logged_problems and not problems:
            LOG.info("Healthy again")
        self._logged_problems = problems
