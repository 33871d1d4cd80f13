"""A whole worker: its servers, its chores, and its health."""

import logging
import os
import secrets
import time
from typing import Any, Self

import msgspec
from oslo_config import cfg
from oslo_messaging.rpc.dispatcher import PingEndpoint

from scheduler_worker.ledger import LedgerUnavailable
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.monitoring import http
from scheduler_worker.openstack import notifications
from scheduler_worker.rpc.server import Server
from scheduler_worker.rpc.transport import RABBIT, open_transport
from scheduler_worker.service.assembly import Assembly
from scheduler_worker.service.housekeeping import BusChore, LedgerChore
from scheduler_worker.service.peers import Peer, PeerApi, Peers

LOG = logging.getLogger(__name__)

_DRAIN_SECONDS = 30.0
_GOODBYE_SECONDS = 3.0
_NEED_RESTART = (
    ("DEFAULT", "transport_url"),
    ("DEFAULT", "host"),
    ("DEFAULT", "state_path"),
    ("scheduler", "topic"),
    ("host_cache", "report_topic"),
    ("ledger", "connection"),
    ("ledger", "timeout"),
    ("prometheus", "listen"),
    ("notifications", "notification_format"),
    ("notifications", "versioned_notifications_topics"),
    *((notifications.SECTION, name) for name in ("driver", "topics", "transport_url")),
)


class Worker:
    """Runs on threads of its own, as a process or embedded in another program."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self.conf = self._first_conf = conf
        # Several workers may share a host, and even a process.
        self.name = f"{conf.host[:200]}:{os.getpid()}:{secrets.token_hex(2)}"
        self.transport = transport = open_transport(conf)
        try:
            self.assembly = assembly = Assembly(conf, self._introduce)
        except LedgerUnavailable as error:
            raise ConfigError(f"[ledger] connection: {error.for_operators()}") from None
        self._peers = peers = Peers(self.name, conf.scheduler.topic)
        assembly.endpoints.extend([PeerApi(peers), PingEndpoint()])
        self._servers = (
            Server(transport, conf.scheduler.topic, conf.host, assembly.endpoints, [peers.topic]),
            Server(transport, conf.host_cache.report_topic, conf.host, assembly.report_endpoints),
        )
        self._listeners = [server.listener for server in self._servers]
        self._ledger_chore = LedgerChore(assembly.scheduler, conf.ledger.timeout, assembly.close)
        self._bus_chore = BusChore(
            conf, transport, self._listeners, peers, self.describe, self._ledger_chore.has_tried
        )
        self._stop_monitoring = http.serve(conf, assembly.journal.metrics, self._why_not_serving)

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
        self._ledger_chore.start()
        self._bus_chore.start()
        while wait and not self.wait_until_ready(timeout=1):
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
        self.conf = self._bus_chore.conf = conf
        for section, name in _NEED_RESTART:
            if _option(conf, section, name) != _option(self._first_conf, section, name):
                LOG.warning("[%s] %s changes only at a restart", section, name)

    def stop(self) -> None:
        """Take no more calls, answer those that were accepted, and let go of everything."""
        # With no broker the replies could not be sent.
        patience = _DRAIN_SECONDS if self.is_consuming else _GOODBYE_SECONDS
        deadline = time.monotonic() + patience
        for listener in self._listeners:
            listener.stop()
        for server in self._servers:
            if not server.stop(deadline - time.monotonic()):
                LOG.warning("Stopping with calls on %s unanswered", server.listener.topic)
        self._ledger_chore.stop(_GOODBYE_SECONDS)
        self._bus_chore.stop(_GOODBYE_SECONDS)
        self._stop_monitoring()

    def peers(self) -> list[Peer]:
        """The other workers on this topic that were heard lately."""
        return self._peers.current()

    def describe(self) -> Peer:
        """This worker, as the others hear of it."""
        scheduler = self.assembly.scheduler
        return Peer(
            name=self.name,
            server=self._first_conf.host,
            ledger_id=scheduler.ledger.id,
            status=scheduler.status(),
            problems=tuple(self.problems()),
            last_heard=time.time(),
        )

    def problems(self) -> list[str]:
        """What is wrong just now, in words for operators. Empty when healthy."""
        own_id = self.assembly.scheduler.ledger.id
        silent_topics = [each.topic for each in self._listeners if not each.is_consuming]
        strangers = [each for each in self.peers() if each.ledger_id not in (None, own_id)]
        return [
            *(f"The broker is not delivering topic {topic}." for topic in silent_topics),
            *self._ledger_chore.problems(),
            *(
                f"Worker {peer.name!r} uses another ledger, so the two can book the same capacity."
                for peer in strangers
                if own_id
            ),
        ]

    def _why_not_serving(self) -> list[str]:
        """A rolling restart waits on this, so it includes the warm-up."""
        return self.problems() or ([] if self.takes_calls else ["Warming up: taking no calls yet."])

    def _introduce(self) -> dict[str, Any]:
        """What `status` says besides the cache's figures."""
        return {"name": self.name, "workers": msgspec.to_builtins([self.describe(), *self.peers()])}


def _option(conf: cfg.ConfigOpts, section: str, name: str) -> object:
    return getattr(conf if section == "DEFAULT" else conf[section], name, None)
