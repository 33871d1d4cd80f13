"""A copy of what nova-scheduler is sent, on a queue that can never hold up a sender."""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from typing import Any

import amqp.exceptions
from oslo_config import cfg

from scheduler_worker.bus.rpc import broker
from scheduler_worker.conf.history import shadow_topic
from scheduler_worker.model.throttle import Throttle

MAX_COPIES = 1_000
_QUEUE_ARGUMENTS = {
    "x-queue-type": "classic",
    "x-max-length": MAX_COPIES,
    "x-max-length-bytes": 16 << 20,
    # Under `reject-publish`, a full queue would fail the conductor's call.
    "x-overflow": "drop-head",
    # The copies hold users' tokens, so they should not lie about for long.
    "x-message-ttl": 300_000,
}
# The queue's limits do not count the copies that have been delivered to us.
_PREFETCH = 10
_ROUND_SECONDS = 1.0


class Copies(threading.Thread):
    """Hands each message to `hear`. It publishes nothing, and declares no exchange."""

    def __init__(
        self,
        conf: cfg.ConfigOpts,
        hear: Callable[[dict[str, Any]], None],
        stands_by: Callable[[], bool],
    ) -> None:
        super().__init__(name="copies", daemon=True)
        self.problem: str | None = "it has not tried yet"
        self.has_tried = threading.Event()
        # Only one shadow can have the copies, and it must be the one that takes the calls.
        self._stands_by = stands_by
        self._conf = conf
        self._hear = hear
        self._queue = f"{shadow_topic(conf)}-copies"
        self._throttle = Throttle()
        self._stopping = threading.Event()

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        while not self._stopping.is_set():
            if self._stands_by():
                self.problem = "it is standing by"
                self.has_tried.set()
                self._stopping.wait(_ROUND_SECONDS)
                continue
            try:
                with broker.opened(broker.connect(self._conf)) as connection:
                    self._consume(connection)
            except Exception as error:
                is_taken = isinstance(error, amqp.exceptions.ResourceLocked)
                self.problem = "another shadow has them" if is_taken else str(error)
                self.has_tried.set()
                self._stopping.wait(_ROUND_SECONDS)

    def _consume(self, connection: Any) -> None:
        topic, channel = self._conf.scheduler.topic, connection.channel()
        # The queue is exclusive, so it goes when this process does.
        channel.queue_declare(self._queue, exclusive=True, arguments=_QUEUE_ARGUMENTS)
        channel.basic_qos(0, _PREFETCH, False)
        channel.basic_consume(self._queue, callback=self._take)
        bind_at = 0.0
        while not (self._stopping.is_set() or self._stands_by()):
            # An exchange may come late, or be made anew, and takes its bindings with it.
            if time.monotonic() >= bind_at:
                self._bind(connection, f"{topic}_fanout", "")
                if self._bind(connection, self._conf.control_exchange, topic):
                    self.problem, bind_at = None, time.monotonic() + _ROUND_SECONDS
                    self.has_tried.set()
                else:
                    self.problem = f"the broker has no exchange named {self._conf.control_exchange}"
            with contextlib.suppress(TimeoutError):
                connection.drain_events(timeout=_ROUND_SECONDS / 4)
            connection.heartbeat_check()

    def _bind(self, connection: Any, exchange: str, key: str) -> bool:
        with contextlib.suppress(amqp.exceptions.NotFound), connection.channel() as channel:
            channel.queue_bind(self._queue, exchange, key)
            return True
        return False

    def _take(self, delivery: Any) -> None:
        delivery.channel.basic_ack(delivery.delivery_tag)
        try:
            message = json.loads(delivery.body)
            self._hear(
                json.loads(message["oslo.message"]) if "oslo.message" in message else message
            )
        except Exception as error:  # Its text may quote a secret, so only its type is logged.
            self._throttle.warn(
                "copy",
                "The shadow skipped a message that it could not handle: %s",
                type(error).__name__,
            )
