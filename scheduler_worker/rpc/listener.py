"""One connection that consumes a topic, and comes back whenever it is lost.

oslo.messaging connects and declares, so the queues are those of any RPC server under the same
options. The consuming is done here, because the library's own loop costs several times what a
report does, buffers without bound, and does not say when it has reconnected.
"""

import contextlib
import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from oslo_messaging._drivers.common import PURPOSE_LISTEN

from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.rpc.message import Message, read_message
from scheduler_worker.rpc.warnings import Throttle

LOG = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
# Waking for each cast of a steady stream costs more than applying it, so they come in bursts.
_BUSY_CASTS_PER_TICK = 50
_REST_SECONDS = 0.005
_RETRY_SECONDS = 1.0
# A loop that has not come round for this long is stuck.
_STUCK_SECONDS = 30.0
_REMEMBERED_IDS = 10_000


class Listener:
    """Hands each message to `deliver` once, on one thread, in order of arrival.

    On each new connection it consumes fanouts only, and leaves the topic's queues to other
    workers until `admit` is called.
    """

    def __init__(
        self,
        transport: Any,
        topic: str,
        server: str,
        deliver: Callable[[Message], None],
        other_fanouts: Sequence[str] = (),
    ) -> None:
        self.topic = topic
        # How many times it has connected. Fanouts may have been lost between any two.
        self.connections = 0
        # Why the broker refused the options, if it did. Trying again is unlikely to help.
        self.refusal: str | None = None
        self._driver = transport._driver
        self._queue_topics = (topic, f"{topic}.{server}")
        self._fanout_topics = (topic, *other_fanouts)
        self._deliver = deliver
        self._link: Any = None
        self._session: _Session | None = None
        self._admitted = 0
        self._recent = _RecentIds()
        self._throttle = Throttle()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"listen-{topic}", daemon=True)

    @property
    def is_consuming(self) -> bool:
        session = self._session
        return session is not None and time.monotonic() - session.ticked_at < _STUCK_SECONDS

    @property
    def takes_calls(self) -> bool:
        session = self._session
        return session is not None and session.takes_calls

    def start(self) -> None:
        self._thread.start()

    def admit(self, connection: int) -> None:
        """Take calls for as long as the connection with this number lasts."""
        self._admitted = connection

    def stop(self, timeout: float = 0) -> None:
        """Calls that have not been handed over go back to the broker."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._connect()
                self._consume()
            except Exception as error:
                self._session = None
                self._lose_connection(error)
                self._stopping.wait(_RETRY_SECONDS)

    def _connect(self) -> None:
        if self._link is not None:
            # This declares the same queues again, with the fanouts that they have kept.
            self._link.ensure_connection()
            return
        link = self._driver._connection_pool.create(PURPOSE_LISTEN, retry=0)
        try:
            for topic in self._queue_topics:
                link.declare_topic_consumer(self._driver._default_exchange, topic)
            for topic in self._fanout_topics:
                link.declare_fanout_consumer(topic, None)
        except Exception:
            link.connection.collect()
            raise
        self._link = link

    def _consume(self) -> None:
        session = _Session(self._link, self._read, self._deliver)
        self.connections += 1
        self._session, self.refusal = session, None
        LOG.info("Listening on topic %s", self.topic)
        while not self._stopping.is_set():
            if self._admitted == self.connections and not session.takes_calls:
                session.take_calls()
            session.tick()
        self._session = None
        session.close()

    def _read(self, delivery: Any) -> Message | None:
        try:
            message = read_message(delivery.body, delivery.properties.get("expiration"))
        except InvalidRequest as fault:
            self._throttle.warn(str(fault), "Dropped a message on %s: %s", self.topic, fault)
            return None
        return message if self._recent.add(message.unique_id) else None

    def _lose_connection(self, error: Exception) -> None:
        if self._stopping.is_set():
            return
        reason = str(error) or type(error).__name__
        if "PRECONDITION_FAILED" in reason or "Configuration Error" in reason:
            self.refusal = reason.rpartition("PRECONDITION_FAILED - ")[2]
        self._throttle.warn(
            reason, "Cannot listen on topic %s, and will keep trying: %s", self.topic, reason
        )
        if self._link is not None:
            # Closing a dead channel politely would wait for an answer.
            self._link.channel = None
            with contextlib.suppress(Exception):
                self._link.connection.collect()
                self._link.connection.maybe_switch_next()


class _Session:
    """The consumers and acknowledgements of one connection."""

    def __init__(
        self,
        link: Any,
        read: Callable[[Any], Message | None],
        deliver: Callable[[Message], None],
    ) -> None:
        self.takes_calls = False
        self.ticked_at = time.monotonic()
        self._link = link
        self._read = read
        self._deliver = deliver
        self._tags: list[str] = []
        self._backlog = 0
        self._casts_in_tick = 0
        self._unacknowledged: list[int] = []
        self._batch = max(1, link.rabbit_qos_prefetch_count // 2)
        link.read_ahead()
        for consumer in self._consumers("fanout"):
            self._subscribe(consumer)

    def take_calls(self) -> None:
        for consumer in self._consumers("topic"):
            self._backlog += consumer.queue.queue_declare(passive=True).message_count
            self._subscribe(consumer)
        self.takes_calls = True

    def tick(self) -> None:
        """Consume for a moment."""
        rest = _REST_SECONDS if self._casts_in_tick >= _BUSY_CASTS_PER_TICK else 0
        self._casts_in_tick = 0
        try:
            self._link.deliver_until(self.ticked_at + _TICK_SECONDS, _TICK_SECONDS, rest)
        except TimeoutError as error:
            if error.errno:  # the connection timed out, not the wait
                raise
            self._backlog = 0
        self._acknowledge()
        self._link.connection.heartbeat_check(rate=self._link.heartbeat_rate)
        self.ticked_at = time.monotonic()

    def close(self) -> None:
        for tag in self._tags:
            self._link.channel.basic_cancel(tag)
        self._acknowledge()
        self._link.close()

    def _consumers(self, exchange_type: str) -> list[Any]:
        return [consumer for consumer in self._link._consumers if consumer.type == exchange_type]

    def _subscribe(self, consumer: Any) -> None:
        self._tags.append(tag := str(len(self._tags) + 1))
        callback = functools.partial(self._on_delivery, consumer)
        # The in-process broker cannot take acknowledgements in batches, and needs none.
        consumer.queue.consume(tag, callback, no_ack=self._link.is_in_process)

    def _on_delivery(self, consumer: Any, raw: Any) -> None:
        delivery = self._link.channel.message_to_python(raw)
        if not self._link.is_in_process:
            self._unacknowledged.append(delivery.delivery_tag)
        if consumer.rabbit_stream_fanout:
            consumer.next_stream_offset = delivery.headers["x-stream-offset"] + 1
        was_waiting = self._backlog > 0 and consumer.type == "topic"
        self._backlog -= was_waiting
        message = self._read(delivery)
        if message is not None:
            message.was_waiting = was_waiting
            self._casts_in_tick += not message.is_call
            self._deliver(message)
        # A call is acknowledged at once, so that no other worker runs it after this one dies.
        if len(self._unacknowledged) >= self._batch or (message and message.is_call):
            self._acknowledge()

    def _acknowledge(self) -> None:
        if self._unacknowledged:
            self._link.channel.basic_ack(self._unacknowledged[-1], multiple=True)
            self._unacknowledged.clear()


class _RecentIds:
    """A sender repeats a message when the broker's confirmation is lost."""

    def __init__(self) -> None:
        self._ids: set[str] = set()
        self._order: deque[str] = deque()

    def add(self, unique_id: str | None) -> bool:
        """Returns whether the id is new."""
        if unique_id in self._ids:
            return False
        if unique_id:
            self._ids.add(unique_id)
            self._order.append(unique_id)
            if len(self._order) > _REMEMBERED_IDS:
                self._ids.remove(self._order.popleft())
        return True
