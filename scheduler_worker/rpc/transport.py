"""oslo.messaging's RabbitMQ transport, with the defaults that a scheduler needs."""

import contextlib
import time
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import oslo_messaging
from amqp import AMQPError, Message
from oslo_config import cfg
from oslo_messaging import server, transport
from oslo_messaging._drivers import amqp, impl_rabbit

from scheduler_worker.model.errors import ConfigError

RABBIT = "oslo_messaging_rabbit"

_OPTIONS = {
    None: transport._transport_opts + server._pool_opts,
    RABBIT: impl_rabbit.rabbit_opts + amqp.amqp_opts,
}
_BAD_URL = "transport_url: must look like rabbit://USER:PASSWORD@HOST:PORT/VIRTUAL_HOST"
_MEMORY_POLL_SECONDS = 0.003
_READ_AHEAD_BYTES = 16 << 10
_REPLY_PROPERTIES = {
    "content_type": "application/json",
    "content_encoding": "utf-8",
    "delivery_mode": 2,  # persistent, as the library sends it
}


class Connection(impl_rabbit.Connection):  # type: ignore[misc]
    """The library's connection, with cheaper reads and replies, and two repairs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_in_process = self._url.startswith("memory://")
        if self.is_in_process:
            # The library sets this to 0, which spins.
            self.connection.transport.polling_interval = _MEMORY_POLL_SECONDS

    def read_ahead(self) -> None:
        """The AMQP library asks for each part of each frame: nine system calls a message."""
        if not self.is_in_process:
            wire = self.channel.connection.transport
            receive = wire._quick_recv
            wire._quick_recv = lambda size: receive(max(size, _READ_AHEAD_BYTES))

    def deliver_until(self, moment: float, silence: float, rest: float) -> None:
        """Run consumers' callbacks. Raises TimeoutError after `silence` seconds without any.

        Whenever it has caught up, it lets messages gather for `rest` seconds.
        """
        if self.is_in_process:
            self.connection.drain_events(timeout=silence)
            return
        amqp_connection = self.channel.connection
        wire = amqp_connection.transport
        with wire.having_timeout(silence):
            while time.monotonic() < moment:
                amqp_connection.drain_events()
                if rest and not wire._read_buffer:
                    time.sleep(rest)

    def direct_send(self, queue: str, envelope: dict[str, str]) -> None:
        """Send a reply. Setting up the library's retries costs as much as a decision does."""
        if not (self.is_in_process or self.kombu_compression):
            reply = Message(msgspec.json.encode(envelope), **_REPLY_PROPERTIES)
            with self._connection_lock, contextlib.suppress(AMQPError, OSError):
                if self.channel is not None:
                    mandatory = self.direct_mandatory_flag
                    self.channel.basic_publish(reply, routing_key=queue, mandatory=mandatory)
                    return
        super().direct_send(queue, envelope)

    def fanout_send(self, topic: str, msg: Any, retry: int | None = None) -> None:
        # The exchange goes with its last listener, yet the library would not declare it again.
        self._declared_exchanges.discard(f"{topic}_fanout")
        super().fanout_send(topic, msg, retry)


def check_config(conf: cfg.ConfigOpts) -> None:
    """Register the transport's options, and raise ConfigError for those that cannot work."""
    check_options(conf, _OPTIONS)
    _set_defaults(conf)
    rpc_url(conf)


def check_options(conf: cfg.ConfigOpts, groups: Mapping[str | None, Iterable[cfg.Opt]]) -> None:
    """Register options of the library, and name those with bad values without quoting any."""
    faults = []
    for group, options in groups.items():
        conf.register_opts(options, group)
        for option in options:
            try:
                (conf[group] if group else conf)[option.dest]
            except (cfg.Error, ValueError):
                faults.append(f"[{group or 'DEFAULT'}] {option.name}: is not a valid value")
    if faults:
        raise ConfigError(*faults)


def parse_url(conf: cfg.ConfigOpts, url: str | None, section: str) -> Any:
    """`url`, or else the one in `[DEFAULT]`. Raises ConfigError, which blames `section`."""
    try:
        return oslo_messaging.TransportURL.parse(conf, url)
    except (oslo_messaging.MessagingException, ValueError, cfg.Error):
        # The library's own words quote the password.
        raise ConfigError(f"[{section}] {_BAD_URL}") from None


def rpc_url(conf: cfg.ConfigOpts, url: str | None = None) -> Any:
    """Like `parse_url`, for the one driver that `Connection` works with."""
    parsed = parse_url(conf, url, "DEFAULT")
    # The library would take an empty URL for none.
    if url == "" or parsed.transport.partition("+")[0] not in ("rabbit", "kombu"):
        raise ConfigError(f"[DEFAULT] {_BAD_URL}")
    return parsed


def create_transport(conf: cfg.ConfigOpts, url: Any = None) -> Any:
    """A transport that has not connected yet, under the options as they stand."""
    try:
        created = oslo_messaging.get_rpc_transport(conf, url)
    except (oslo_messaging.MessagingException, RuntimeError, ValueError, cfg.Error) as error:
        raise ConfigError(f"[{RABBIT}] {error}") from None
    created._driver._connection_pool.connection_cls = Connection
    return created


def open_transport(conf: cfg.ConfigOpts) -> Any:
    """A transport that has not connected yet, with a worker's defaults."""
    check_config(conf)
    return create_transport(conf)


def _set_defaults(conf: cfg.ConfigOpts) -> None:
    conf.set_default("control_exchange", "nova")
    # A backlog stays in the broker, and only this many casts can stand before a call.
    conf.set_default("rabbit_qos_prefetch_count", 32, RABBIT)
    # How long a reply to a caller that has gone holds a thread.
    conf.set_default("kombu_missing_consumer_retry_timeout", 10, RABBIT)
    # How long the fanout queues of a killed worker go on filling. Queues with fixed names
    # may exist already, and the broker refuses to declare them with another figure.
    if not (conf[RABBIT].rabbit_stream_fanout or conf[RABBIT].use_queue_manager):
        conf.set_default("rabbit_transient_queues_ttl", 120, RABBIT)
