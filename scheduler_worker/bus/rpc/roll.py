"""A count of live processes that the broker keeps: the readers of a queue that has no messages."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

from oslo_config import cfg

from scheduler_worker.bus.rpc import broker
from scheduler_worker.bus.rpc.transport import rabbit_options, rpc_url

# The broker strikes a process off at once if it ends, and if it freezes, after at least this long.
HEARTBEAT_SECONDS = 10
_UNUSED_QUEUE_MILLISECONDS = 60_000
_CONSUMER_TAG = "present"


class Roll:
    """One process's view of the roll. Not thread-safe. After any error, the process is off it.

    Call `count` every second or so, since that is what the broker takes for a heartbeat.
    """

    def __init__(self, connection: Any, queue: str, is_replicated: bool) -> None:
        self._connection = connection
        self._channel = connection.channel()
        self._queue = queue
        self._is_replicated = is_replicated

    @classmethod
    @contextlib.contextmanager
    def open(cls, conf: cfg.ConfigOpts, queue: str) -> Iterator[Self]:
        # Like the library's short-lived queues, it must outlast the loss of any one broker.
        is_replicated = rabbit_options(conf, rpc_url(conf))["rabbit_transient_quorum_queue"]
        with broker.opened(broker.connect(conf).clone(heartbeat=HEARTBEAT_SECONDS)) as connection:
            # A broker that freezes must not keep us from the others. The demo's has no socket.
            if sock := getattr(connection.connection, "sock", None):
                sock.settimeout(HEARTBEAT_SECONDS)
            yield cls(connection, queue, is_replicated)

    def count(self) -> int:
        """How many are on the roll, this process included if it is."""
        arguments = {
            "x-queue-type": "quorum" if self._is_replicated else "classic",
            "x-expires": _UNUSED_QUEUE_MILLISECONDS,
        }
        declared = self._channel.queue_declare(
            self._queue, durable=self._is_replicated, auto_delete=False, arguments=arguments
        )
        return int(declared.consumer_count)

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        self._channel.basic_consume(
            self._queue, no_ack=True, callback=lambda message: None, consumer_tag=_CONSUMER_TAG
        )
        yield
        # After an error there is nothing to cancel, as the connection is closed.
        self._channel.basic_cancel(_CONSUMER_TAG)

    def watch(self, seconds: float) -> None:
        """Pause, but raise at once if the broker drops the connection or the queue."""
        with contextlib.suppress(TimeoutError):
            self._connection.drain_events(timeout=seconds)
