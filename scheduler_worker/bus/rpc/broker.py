"""Connections of our own, for what oslo.messaging has no way to ask of the broker."""

import contextlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import amqp.exceptions
from kombu.connection import Connection
from oslo_config import cfg
from oslo_utils.netutils import escape_ipv6

from scheduler_worker.bus.rpc import tls
from scheduler_worker.bus.rpc.transport import rabbit_options, rpc_url


def queue_state(conf: cfg.ConfigOpts, queue: str, url: Any = None) -> tuple[int, int]:
    """How many messages wait in the queue, and how many servers read it."""
    is_missing = amqp.exceptions.NotFound, amqp.exceptions.ChannelError
    with opened(connect(conf, url)) as connection, contextlib.suppress(*is_missing):
        _, waiting, consumers = connection.channel().queue_declare(queue, passive=True)
        return waiting, consumers
    return 0, 0


def connect(conf: cfg.ConfigOpts, url: Any = None) -> Any:
    """A kombu connection, not yet open, with the settings that oslo.messaging gives its own.

    The library does not lend those out, so a test holds the two against each other.
    """
    url = url or rpc_url(conf)
    options = rabbit_options(conf, url)
    scheme = url.transport.removeprefix("kombu+").replace("rabbit", "amqp")
    brokers = [
        f"{quote(host.username or '', '')}:{quote(host.password or '', '')}@"
        f"{escape_ipv6(host.hostname)}:{host.port or 5672}"
        for host in url.hosts
    ]
    return Connection(  # type: ignore[no-untyped-call]
        [f"{scheme}://{each}/{quote(url.virtual_host or '', '')}" for each in brokers or [""]],
        ssl=tls.settings(options, [host.hostname for host in url.hosts]),
        login_method=options["rabbit_login_method"],
        heartbeat=options["heartbeat_timeout_threshold"],
        failover_strategy=options["kombu_failover_strategy"],
    )


@contextlib.contextmanager
def opened(connection: Any) -> Iterator[Any]:
    """Open the connection, trying each broker in turn with no pause. It closes with the block."""
    with connection:
        connection.ensure_connection(
            max_retries=len(connection.alt), interval_start=0, interval_step=0
        )
        yield connection
