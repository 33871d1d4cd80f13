"""A whole worker: its servers, its periodic tasks, and its health."""

import contextlib
import functools
import logging
import os
import secrets
import threading
import time
from collections.abc import Sequence
from typing import Any, Self

import msgspec
import oslo_messaging
from oslo_config import cfg

from scheduler_worker.bus.rpc.dispatcher import ALWAYS, Permit
from scheduler_worker.bus.rpc.server import Server
from scheduler_worker.bus.rpc.transport import RABBIT, open_transport
from scheduler_worker.cmd.bridge_process import BridgeProcess
from scheduler_worker.cmd.worker import http
from scheduler_worker.cmd.worker.admission import Admission
from scheduler_worker.cmd.worker.assembly import Assembly
from scheduler_worker.cmd.worker.casts import Casts
from scheduler_worker.cmd.worker.housekeeping import (
    BuildsTask,
    HistoryTask,
    LedgerTask,
    UpkeepTask,
    WholeReportsTask,
)
from scheduler_worker.cmd.worker.peers import ANNOUNCE_SECONDS, WARMING_UP, Peer, PeerApi, Peers
from scheduler_worker.cmd.worker.readiness import ReadinessTask
from scheduler_worker.cmd.worker.room import RoomTask
from scheduler_worker.conf.history import own_topic
from scheduler_worker.model.bridge import refresh_topic
from scheduler_worker.model.errors import ConfigError
from scheduler_worker.openstack import notifications
from scheduler_worker.service.api.nova_api import BaseApi
from scheduler_worker.storage.ledger import LedgerUnavailable

LOG = logging.getLogger(__name__)

_DRAIN_SECONDS = 30.0
_GOODBYE_SECONDS = 3.0
_NEED_RESTART = (
    ("DEFAULT", "transport_url"),
    ("DEFAULT", "host"),
    ("DEFAULT", "state_path"),
    ("scheduler", "topic"),
    ("scheduler", "shadow"),
    ("host_cache", "report_topic"),
    ("ledger", "connection"),
    ("ledger", "timeout"),
    ("prometheus", "listen"),
    ("notifications", "notification_format"),
    ("notifications", "versioned_notifications_topics"),
    *((notifications.SECTION, name) for name in ("driver", "topics", "transport_url")),
)


class Worker:
    """Runs on threads of its own, as a process or embedded in another program.

    One that has its `own_bridge` is healthy only while that is, whatever other bridges do.
    """

    def __init__(self, conf: cfg.ConfigOpts, own_bridge: BridgeProcess | None = None) -> None:
        self.conf = self._first_conf = conf
        self._own_bridge = own_bridge
        # Several workers may share a host, and even a process.
        self.name = f"{conf.host[:200]}:{os.getpid()}:{secrets.token_hex(2)}"
        self.transport = open_transport(conf)
        client = oslo_messaging.get_rpc_client(self.transport, oslo_messaging.Target(), retry=1)
        report_topic = conf.host_cache.report_topic
        self._peers = peers = Peers(self.name, own_topic(conf))
        self._casts = casts = Casts(client, refresh_topic(report_topic), peers.topic)
        self._is_warm = threading.Event()
        try:
            self.assembly = assembly = Assembly(
                conf, casts.ask_bridges, self._introduce, self._is_warm, self._stands_by
            )
        except LedgerUnavailable as error:
            raise ConfigError(f"[ledger] connection: {error.for_operators()}") from None
        self._admission = Admission(conf, assembly.scheduler, peers)

        self._calls = self._server(
            own_topic(conf), assembly.endpoints, self._is_warm, self._admission
        )
        self._reports = self._server(report_topic, assembly.report_endpoints)
        self._servers = (
            self._calls,
            self._reports,
            self._server(peers.topic, [PeerApi(peers), BaseApi()]),
        )

        self._ledger_task = LedgerTask(assembly, conf.ledger.timeout)
        self._holds_task = UpkeepTask(assembly.hold_upkeep, self._is_warm)
        self._reserve_task = UpkeepTask(assembly.scheduler.reserve, self._is_warm)
        self._reports_task = WholeReportsTask(assembly.scheduler.updates.changes, casts)
        self._history_task = HistoryTask(assembly.history)
        self._builds_task = BuildsTask(conf, client, assembly.scheduler)
        self._room_task = RoomTask(assembly, lambda: self.conf, self._is_warm)
        self._readiness_task = ReadinessTask(
            conf,
            casts,
            assembly.scheduler,
            self._calls,
            self._reports,
            self._is_warm,
            peers,
            self._admission,
            self.describe,
            self._ledger_task.has_tried,
            assembly.rehearse,
            has_own_bridge=own_bridge is not None,
        )
        self._stop_monitoring = http.serve(conf, assembly.journal.metrics, self._why_not_serving)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    @property
    def is_consuming(self) -> bool:
        return not self._silent_topics()

    @property
    def is_alive(self) -> bool:
        """False if a restart might help."""
        return self.is_consuming and not self.assembly.scheduler.stuck_plugin()

    @property
    def takes_calls(self) -> bool:
        return self._is_open and self._calls.is_consuming and self._reports.is_consuming

    @property
    def standby(self) -> str | None:
        """Why this worker leaves the calls to the workers of another ledger, if it does."""
        return self._admission.standby

    @property
    def _is_open(self) -> bool:
        return self._is_warm.is_set() and self._admission.is_admitted

    def start(self, *, wait: bool = True) -> Self:
        """With `wait`, return when it takes calls or stands by, however long the broker is away."""
        for server in self._servers:
            if server is not self._calls:  # The readiness task starts that one, after the warm-up.
                server.start()
        self._admission.start()
        if shadow := self.assembly.shadow:
            shadow.start()
        self._ledger_task.start()
        self._holds_task.start()
        self._reserve_task.start()
        self._reports_task.start()
        self._history_task.start()
        self._builds_task.start()
        self._room_task.start()
        self._readiness_task.start()
        while wait and not self.wait_until_ready(timeout=1):
            pass
        return self

    def wait_until_ready(self, timeout: float) -> bool:
        """Returns whether the worker takes calls or stands by.

        Raises ConfigError, and stops, if the broker refuses the queue options.
        """
        deadline = time.monotonic() + timeout
        while not (self.takes_calls or self.standby) and time.monotonic() < deadline:
            for server in self._servers:
                if refusal := server.refusal:
                    self.stop()
                    raise ConfigError(f"[{RABBIT}] must match the broker's queues: {refusal}")
            time.sleep(0.01)
        return self.takes_calls or bool(self.standby)

    def reload(self, conf: cfg.ConfigOpts) -> None:
        """Take up new settings and keep the cache. Raises ConfigError, having changed nothing."""
        self.assembly.reload(conf)
        self._calls.replace_endpoints(self.assembly.endpoints)
        self._readiness_task.reconfigure(conf)
        self.conf = conf
        for section, name in _NEED_RESTART:
            if _option(conf, section, name) != _option(self._first_conf, section, name):
                LOG.warning("[%s] %s changes only at a restart", section, name)

    def stop(self) -> bool:
        """Take no more calls, and answer those that were accepted. Returns whether it could."""
        # With no broker the replies could not be sent.
        patience = _DRAIN_SECONDS if self.is_consuming else _GOODBYE_SECONDS
        deadline = time.monotonic() + patience
        self._readiness_task.stop(_GOODBYE_SECONDS)
        self._holds_task.stop(_GOODBYE_SECONDS)
        self._reserve_task.stop(_GOODBYE_SECONDS)
        self._reports_task.stop(_GOODBYE_SECONDS)
        self._builds_task.stop(_GOODBYE_SECONDS)
        self._room_task.stop(_GOODBYE_SECONDS)
        for server in self._servers:
            server.stop()
        unanswered = [
            each.topic for each in self._servers if not each.wait(deadline - time.monotonic())
        ]
        for topic in unanswered:
            LOG.warning("Stopping with calls on %s unanswered", topic)
        self._admission.stop(_GOODBYE_SECONDS)
        if shadow := self.assembly.shadow:
            shadow.stop(_GOODBYE_SECONDS)
        has_stopped = self._ledger_task.stop(_GOODBYE_SECONDS)
        has_stopped &= self._history_task.stop(_GOODBYE_SECONDS)
        if time.monotonic() < deadline:
            with contextlib.suppress(Exception):
                self.transport.cleanup()
        self._stop_monitoring()
        return has_stopped and not unanswered

    def peers(self) -> list[Peer]:
        """The other workers on this topic that were heard lately."""
        return self._peers.current()

    def describe(self) -> Peer:
        """This worker, as the others hear of it."""
        scheduler, is_admitted = self.assembly.scheduler, self._admission.is_admitted
        return Peer(
            name=self.name,
            server=self._first_conf.host,
            ledger_id=scheduler.ledger.id,
            status=scheduler.status(),
            problems=tuple(self.problems()),
            last_heard=time.time(),
            interval=ANNOUNCE_SECONDS,
            takes_calls=is_admitted and self._calls.is_consuming,
            is_warm=self._is_open,
            is_admitted=is_admitted,
            tickets=self._admission.tickets,
        )

    def problems(self) -> list[str]:
        """What is wrong just now, in words for operators. Empty when healthy."""
        scheduler, own_bridge = self.assembly.scheduler, self._own_bridge
        plugin = scheduler.stuck_plugin()
        is_bridge_silent = own_bridge.is_silent if own_bridge else scheduler.bridges.are_silent
        return [
            *(f"The broker is not delivering topic {topic}." for topic in self._silent_topics()),
            *filter(None, [self.standby]),
            *([f"Plug-in {plugin} is stuck."] if plugin else self._ledger_task.problems()),
            *(self.assembly.shadow.problems() if self.assembly.shadow else ()),
            *(["The Nova bridge is silent."] if is_bridge_silent else []),
        ]

    def _server(
        self,
        topic: str,
        endpoints: Sequence[object],
        is_open: threading.Event | None = None,
        permit: Permit = ALWAYS,
    ) -> Server:
        target = oslo_messaging.Target(topic=topic, server=self.conf.host)
        probe = functools.partial(self._casts.probe, topic)
        return Server(self.transport, target, endpoints, probe, is_open, permit)

    def _stands_by(self) -> bool:
        return bool(self.standby)

    def _silent_topics(self) -> list[str]:
        """The topic of the calls does not count during the warm-up, nor while standing by."""
        expects_calls = self._calls.connections and not self.standby
        servers = (each for each in self._servers if each is not self._calls or expects_calls)
        return [server.topic for server in servers if not server.is_consuming]

    def _why_not_serving(self) -> list[str]:
        """What /healthz says. A rolling restart waits on that, so it includes the warm-up."""
        return self.problems() or ([] if self.takes_calls else [WARMING_UP])

    def _introduce(self) -> dict[str, Any]:
        """What `status` says besides the cache's figures."""
        return {"name": self.name, "workers": msgspec.to_builtins([self.describe(), *self.peers()])}


def _option(conf: cfg.ConfigOpts, section: str, name: str) -> object:
    return getattr(conf if section == "DEFAULT" else conf[section], name, None)
