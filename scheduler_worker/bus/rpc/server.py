"""oslo.messaging's server for one topic, started and watched so that nobody waits for it.

The library reconnects by itself and tells nobody. So the server sends itself a numbered cast each
second, to learn whether the broker still delivers and whether any fanout was lost.
"""

import contextlib
import functools
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import oslo_messaging
from oslo_messaging.rpc.server import RPCServer

from scheduler_worker.bus.rpc import broker
from scheduler_worker.bus.rpc.dispatcher import ALWAYS, Dispatcher, Permit
from scheduler_worker.bus.rpc.transport import rabbit_options, rpc_url
from scheduler_worker.model.throttle import Throttle

LOG = logging.getLogger(__name__)

_PROBE_SECONDS = 1.0
_WAKE_SECONDS = 0.05
# The broker is not delivering if nothing has arrived for this long after a probe.
_SILENT_SECONDS = 3.0
# After that, so many more give the library time to reconnect by itself.
_UNHEARD_PROBES = 3
# A cast that has kept the listener for this long is stuck.
_STUCK_SECONDS = 30.0


class _OrderedServer(RPCServer):  # type: ignore[misc]
    """The library would hand casts to its threads too, out of order and without bound."""

    def __init__(
        self,
        transport: Any,
        target: oslo_messaging.Target,
        dispatcher: Dispatcher,
        accept: Callable[[Any, Callable[[], None]], None],
    ) -> None:
        super().__init__(transport, target, dispatcher)
        self._accept = accept

    def _on_incoming(self, incoming: list[Any]) -> None:
        self._accept(incoming[0], functools.partial(self._process_incoming, incoming))


class Server:
    """`probe` must cast something harmless, in the given context, to all servers of the topic.

    It subscribes once the `permit` admits it, and unsubscribes while that has it stand by.
    """

    def __init__(
        self,
        transport: Any,
        target: oslo_messaging.Target,
        endpoints: Sequence[object],
        probe: Callable[[dict[str, Any]], None],
        is_open: threading.Event | None = None,
        permit: Permit = ALWAYS,
    ) -> None:
        self.topic: str = target.topic
        # This rises when the server begins to hear the topic, and whenever it may have lost casts.
        # It starts again from 0 after standing by.
        self.connections = 0
        # Why the broker refused the options, if it did. Trying again is unlikely to help.
        self.refusal: str | None = None
        self._transport = transport
        self._target = target
        self._probe = probe
        self._permit = permit
        threads = transport.conf.executor_thread_pool_size
        self._dispatcher = Dispatcher(endpoints, threads, is_open, permit)
        # Every server of the topic hears each probe, and knows its own by this token.
        self._token = secrets.token_hex(4)
        self._probes_sent = 0
        self._probe_expected = -1
        # A probe that finds its stream deleted is sent again by the library, and is only late.
        rabbit = rabbit_options(transport.conf, rpc_url(transport.conf))
        self._slowest_probe = (
            rabbit["rabbit_retry_interval"] if rabbit["rabbit_stream_fanout"] else _SILENT_SECONDS
        )
        # When the first probe left that nothing has arrived since, and when the listener got busy.
        self._unanswered_since = self._busy_since = math.inf
        self._throttle = Throttle()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"serve-{self.topic}", daemon=True)

    @property
    def is_started(self) -> bool:
        return self._thread.ident is not None

    @property
    def is_consuming(self) -> bool:
        now = time.monotonic()
        if not self.connections or self._stopping.is_set() or self._permit.standby:
            return False
        if self._busy_since < now:
            return now - self._busy_since < _STUCK_SECONDS
        return now - self._unanswered_since < _SILENT_SECONDS

    def replace_endpoints(self, endpoints: Sequence[object]) -> None:
        self._dispatcher.replace_endpoints(endpoints)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Calls that have not been accepted go back to the broker."""
        self._stopping.set()

    def wait(self, timeout: float) -> bool:
        """Wait until the accepted calls have been answered. Returns False if time ran out."""
        deadline = time.monotonic() + timeout
        if self.is_started:
            self._thread.join(timeout)
        return self._dispatcher.drain(deadline - time.monotonic())

    def _run(self) -> None:
        while server := self._connect():
            self._watch()
            stopped = threading.Event()
            threading.Thread(target=_shut_down, args=[server, stopped], daemon=True).start()
            # An idle listener sleeps for up to five seconds, unless a message wakes it.
            while not stopped.wait(_WAKE_SECONDS):
                self._send_probe()
            if not self._permit.is_admitted:
                self.connections, self._probe_expected = 0, -1

    def _watch(self) -> None:
        """Probe until told to stop or stand by, or until the listener hears none of the probes.

        Such a listener may be reading a new stream from its place in one that was deleted.
        """
        unheard, pause = 0, 0.0
        while not (self._stopping.wait(pause) or self._permit.standby):
            is_deaf = time.monotonic() - self._unanswered_since > _SILENT_SECONDS
            unheard = unheard + 1 if self._send_probe() and is_deaf else 0
            if unheard > _UNHEARD_PROBES and self._busy_since == math.inf:
                LOG.warning("Topic %s has gone quiet: subscribing again", self.topic)
                return
            pause = _PROBE_SECONDS if self.connections or is_deaf else _WAKE_SECONDS

    def _connect(self) -> Any:
        while not self._stopping.is_set():
            if not self._permit.is_admitted:
                self._stopping.wait(_WAKE_SECONDS)
                continue
            try:
                waiting, _ = broker.queue_state(self._transport.conf, self.topic)
                self._dispatcher.expect_backlog(waiting)
                server = _OrderedServer(
                    self._transport, self._target, self._dispatcher, self._accept
                )
                server.start()
            except Exception as error:
                reason = str(error) or type(error).__name__
                if "PRECONDITION_FAILED" in reason or "Configuration Error" in reason:
                    self.refusal = reason.rpartition("PRECONDITION_FAILED - ")[2]
                self._throttle.warn(
                    reason,
                    "Cannot listen on topic %s, and will keep trying: %s",
                    self.topic,
                    reason,
                )
                self._stopping.wait(_PROBE_SECONDS)
            else:
                return server
        return None

    def _accept(self, incoming: Any, serve: Callable[[], None]) -> None:
        self._busy_since = time.monotonic()
        try:
            if incoming.ctxt.get("prober") == self._token:
                self._hear_probe(incoming.ctxt["probe_number"])
            else:
                self._dispatcher.accept(incoming, serve)
        finally:
            self._unanswered_since = self._busy_since = math.inf

    def _hear_probe(self, number: int) -> None:
        if number > self._probe_expected and not self._stopping.is_set():
            self.connections += 1
            LOG.info("Listening on topic %s", self.topic)
        self._probe_expected = max(self._probe_expected, number + 1)

    def _send_probe(self) -> bool:
        """Returns whether the broker took the probe."""
        now, number = time.monotonic(), self._probes_sent
        self._unanswered_since = min(self._unanswered_since, now)
        try:
            self._probe({"prober": self._token, "probe_number": number})
        except Exception:
            return False
        finally:
            # A probe that had to wait for the broker counts as lost, as others' casts may be.
            self._probes_sent += 1 if time.monotonic() - now < self._slowest_probe else 2
        return True


def _shut_down(server: Any, stopped: threading.Event) -> None:
    with contextlib.suppress(Exception):
        server.stop()
        server.wait()
    stopped.set()
