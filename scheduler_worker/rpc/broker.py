"""Questions for the broker that oslo.messaging has no way to ask."""

import contextlib
import ssl
from typing import Any
from urllib.parse import quote

import amqp.exceptions
from kombu.connection import Connection
from oslo_config import cfg
from oslo_utils.netutils import escape_ipv6

from scheduler_worker.rpc.transport import rabbit_options, rpc_url


def queue_state(conf: cfg.ConfigOpts, queue: str, url: Any = None) -> tuple[int, int]:
    """How many messages wait in the queue, and how many servers read it."""
    with connect(conf, url or rpc_url(conf)) as connection:
        connection.ensure_connection(
            max_retries=len(connection.alt), interval_start=0, interval_step=0
        )
        with contextlib.suppress(amqp.exceptions.NotFound, amqp.exceptions.ChannelError):
            _, waiting, consumers = connection.channel().queue_declare(queue, passive=True)
            return waiting, consumers
    return 0, 0


def connect(conf: cfg.ConfigOpts, url: Any) -> Any:
    """A kombu connection with the transport's brokers, credentials and TLS."""
    options = rabbit_options(conf, url)
    scheme = url.transport.removeprefix("kombu+").replace("rabbit", "amqp")
    addresses = [
        f"{scheme}://{quote(host.username or '', '')}:{quote(host.password or '', '')}@"
        f"{escape_ipv6(host.hostname)}:{host.port or 5672}/{quote(url.virtual_host or '', '')}"
        for host in url.hosts
    ]
    return Connection(  # type: ignore[no-untyped-call]
        addresses or f"{scheme}://",
        ssl=options["ssl"] and (_tls(options) or True),
        login_method=options["rabbit_login_method"],
    )


def _tls(options: dict[str, Any]) -> dict[str, Any]:
    files = {"keyfile": "ssl_key_file", "certfile": "ssl_cert_file", "ca_certs": "ssl_ca_file"}
    tls: dict[str, Any] = {key: options[name] for key, name in files.items() if options[name]}
    if "ca_certs" in tls:
        # With none, kombu checks the name of whichever broker it is connecting to.
        tls |= {"cert_reqs": ssl.CERT_REQUIRED, "server_hostname": None}
    return tls
