"""A whole worker: its servers, and the chores that keep it current."""

import contextlib
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, Self

import msgspec
import oslo_messaging
from oslo_config import cfg
from oslo_messaging.rpc.dispatcher import PingEndpoint

from scheduler_worker.ledger import LedgerUnavailable
from scheduler_worker.model.errors import ConfigError, SchedulerUnavailable
from scheduler_worker.rpc.server import Server
from scheduler_worker.rpc.transport import RABBIT, open_transport
from scheduler_worker.rpc.warnings import Throttle
from scheduler_worker.service.assembly import Assembly
from scheduler_worker.service.peers import ANNOUNCE_SECONDS, Peer, PeerApi, Peers, peer_topic
from scheduler_worker.service.warmup import StaleWatch, Warmup

LOG = logging.getLogger(__name__)

_CHORE_SECONDS = 1.0
# Until calls are taken, every moment counts.
_STARTING_CHORE_SECONDS = 0.05
_DRAIN_SECONDS = 30.0
_GOODBYE_SECONDS = 2.0
_NEED_RESTART = (
    ("DEFAULT", "transport_url"),
    ("DEFAULT", "host"),
    ("DEFAULT", "state_path"),
    ("scheduler", "topic"),
    ("host_cache", "report_topic"),
    ("ledger", "connection"),
    ("ledger", "timeout"),
    ("prometheus", "listen"),
)


class Worker:
    """Runs on threads of its own, in a process of its own or embedded in another."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self.conf = self._first_conf = conf
        # Several workers may share a host, and even a process.
        self.name = f"{conf.host[:200]}:{os.getpid()}:{secrets.token_hex(2)}"
        self.transport = open_transport(conf)
        try:
            self.assembly = Assembly(conf, self.transport)
        except LedgerUnavailable as error:
            raise ConfigError(f"[ledger] connection: {error.for_operators()}") from None
        self._scheduler = self.assembly.scheduler
        self._peers = Peers(self.name)
        self._peer_topic = peer_topic(conf.scheduler.topic)
        self.assembly.endpoints.extend([PeerApi(self._peers), PingEndpoint()])
        self._servers = (
            Server(
                self.transport,
                conf.scheduler.topic,
                conf.host,
                self.assembly.endpoints,
                other_fanouts=[self._peer_topic],
            ),
            Server(
                self.transport,
                conf.host_cache.report_topic,
                conf.host,
                self.assembly.report_endpoints,
            ),
        )
        self._listeners = [server.listener for server in self._servers]
        self._client = oslo_messaging.get_rpc_client(self.transport, oslo_messaging.Target())

        self._ledger_fault: str | None = None
        self._synced_at: float | None = None
        self._connections = [0] * len(self._listeners)
        self._warmup: Warmup | None = None
        self._hosts_up = 0
        self._stale_watch = StaleWatch()
        self._announced: tuple[float, str | None] = (0.0, None)
        self._logged_problems: set[str] = set()
        self._throttle = Throttle()
        self._stopping = threading.Event()
        # Two threads, so that a dead database and a dead broker do not hold each other up.
        self._chores = [
            threading.Thread(target=self._repeat, args=[chore], name=chore.__name__, daemon=True)
            for chore in (self._tend_ledger, self._tend_bus)
        ]

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    @property
    def is_consuming(self) -> bool:
        return all(listener.is_consuming for listener in self._listeners)

    @property
    def takes_calls(self) -> bool:
        return all(listener.takes_calls for listener in self._listeners)

    def start(self, *, wait: bool = True) -> Self:
        """With `wait`, return when calls are taken, however long the broker is away."""
        for server in self._servers:
            server.start()
        for chore in self._chores:
            chore.start()
        while wait and not self.wait_until_ready(_CHORE_SECONDS):
            pass
        return self

    def wait_until_ready(self, timeout: float) -> bool:
        """Raises ConfigError, and stops, if the broker refuses the queue options."""
        deadline = time.monotonic() + timeout
        while not self.takes_calls and time.monotonic() < deadline:
            for listener in self._listeners:
                if refusal := listener.refusal:
                    self.stop()
                    raise ConfigError(f"[{RABBIT}] must match the broker's queues: {refusal}")
            time.sleep(0.01)
        return self.takes_calls

    def reload(self, conf: cfg.ConfigOpts) -> None:
        """Take up new settings and keep the cache. Raises ConfigError, having changed nothing."""
        self.assembly.reload(conf)
        self.conf = conf
        for section, name in _NEED_RESTART:
            if _option(conf, section, name) != _option(self._first_conf, section, name):
                LOG.warning("[%s] %s changes only at a restart", section, name)

    def stop(self) -> None:
        """Take no more calls, answer those that were accepted, and let go of everything."""
        # With no broker the replies could not be sent.
        patience = _DRAIN_SECONDS if self.is_consuming else _GOODBYE_SECONDS
        self._stopping.set()
        for listener in self._listeners:
            listener.stop()
        for server in self._servers:
            if not server.stop(patience):
                LOG.warning("Stopping with calls on %s unanswered", server.listener.topic)
        for step in (self._close_ledger, self._close_bus):
            # Neither a database nor a broker that has gone may keep the process alive.
            closer = threading.Thread(target=step, daemon=True)
            closer.start()
            closer.join(_GOODBYE_SECONDS)

    def peers(self) -> list[Peer]:
        """The other workers on this topic that were heard lately."""
        return self._peers.current()

    def describe(self) -> Peer:
        """This worker, as the others hear of it."""
        ledger_id, status = self._scheduler.ledger.id, self._scheduler.status()
        problems = tuple(self.problems())
        return Peer(self.name, self._first_conf.host, ledger_id, status, problems, time.time())

    def problems(self) -> list[str]:
        """What is wrong just now, in words for operators. Empty when healthy."""
        found = [
            f"The broker is not delivering topic {listener.topic}."
            for listener in self._listeners
            if not listener.is_consuming
        ]
        if self._ledger_fault:
            found.append(self._ledger_fault)
        elif self._synced_at and time.monotonic() - self._synced_at > self._ledger_patience():
            found.append("The ledger is not answering.")
        own_id = self._scheduler.ledger.id
        found.extend(
            f"Worker {peer.name!r} uses another ledger, so the two can book the same capacity."
            for peer in self.peers()
            if own_id and peer.ledger_id not in (None, own_id)
        )
        return found

    def _ledger_patience(self) -> float:
        return float(2 * self._first_conf.ledger.timeout + 2 * _CHORE_SECONDS)

    def _repeat(self, chore: Callable[[], float]) -> None:
        """A chore returns the seconds until it wants to run again."""
        pause = 0.0
        while not self._stopping.wait(pause):
            try:
                pause = chore()
            except Exception as error:
                self._throttle.warn(chore.__name__, "Housekeeping failed", cause=error)
                pause = _CHORE_SECONDS

    def _tend_ledger(self) -> float:
        try:
            self._scheduler.sync()
            self._ledger_fault = None
        except SchedulerUnavailable as error:
            if isinstance(error, LedgerUnavailable) and error.detail:
                self._throttle.warn(error.detail, "The database says: %s", error.detail)
            self._ledger_fault = str(error)
        finally:
            self._synced_at = time.monotonic()
        return _CHORE_SECONDS

    def _tend_bus(self) -> float:
        if self.is_consuming and self._synced_at is not None:
            status = self._scheduler.status()
            self._announce()
            self._keep_warm(status["hosts_up"], status["hosts"] - status["hosts_up"])
        if any(self._connections):
            self._log_problems()
        return _CHORE_SECONDS if self.takes_calls else _STARTING_CHORE_SECONDS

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
        if self._warmup.should_ask(now):
            self._ask_for_reports()
            self._warmup.asked(now)
        expected = max([self._hosts_up, *(peer.hosts_up for peer in self.peers())])
        if self._warmup.is_over(hosts_up, expected, now):
            LOG.info("Taking calls, with %d hosts up", hosts_up)
            self._warmup = None
            for listener, connection in zip(self._listeners, connections, strict=True):
                listener.admit(connection)

    def _ask_for_reports(self) -> None:
        for topic in self.conf.host_cache.resync_topics:
            self._fanout("publish_service_capabilities", {}, topic=topic, version="2.0")

    def _announce(self) -> None:
        now, ledger_id = time.monotonic(), self._scheduler.ledger.id
        due_at, announced_id = self._announced
        if now >= due_at or ledger_id != announced_id or self._peers.has_newcomer:
            self._announced, self._peers.has_newcomer = (now + ANNOUNCE_SECONDS, ledger_id), False
            self._tell_peers("announce", worker=msgspec.to_builtins(self.describe()))

    def _tell_peers(self, method: str, **arguments: Any) -> None:
        self._fanout(method, arguments, topic=self._peer_topic, namespace="peers", version="1.0")

    def _fanout(self, method: str, arguments: dict[str, Any], **target: str) -> None:
        try:
            # A pooled connection finds out only now that the broker was restarted.
            self._client.prepare(fanout=True, retry=2, **target).cast({}, method, **arguments)
        except Exception as error:
            self._throttle.warn(method, "Could not send %s: %s", method, error)

    def _log_problems(self) -> None:
        problems = set(self.problems())
        for problem in sorted(problems - self._logged_problems):
            LOG.error("%s", problem)
        if self._logged_problems and not problems:
            LOG.info("Healthy again")
        self._logged_problems = problems

    def _close_ledger(self) -> None:
        with contextlib.suppress(SchedulerUnavailable):
            self._scheduler.sync()
        self._chores[0].join()
        self.assembly.close()

    def _close_bus(self) -> None:
        self._chores[1].join()
        if any(self._connections):
            self._tell_peers("leave", name=self.name)
        with contextlib.suppress(Exception):
            self.transport.cleanup()


def _option(conf: cfg.ConfigOpts, section: str, name: str) -> object:
    return getattr(conf if section == "DEFAULT" else conf[section], name, None)
