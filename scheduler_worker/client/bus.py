"""A connection to the broker that never blocks for ever, and raises only our own errors."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Self

import amqp.exceptions
import kombu.exceptions
import oslo_messaging
from oslo_config import cfg

from scheduler_worker.bus.rpc import broker
from scheduler_worker.bus.rpc.transport import create_transport, fanout, rpc_url
from scheduler_worker.bus.wire.changes import Address
from scheduler_worker.conf import register
from scheduler_worker.model.errors import NoValidHost, SchedulerError, SchedulerUnavailable

# An idle listener takes up to five seconds to notice that it should stop.
_CLOSE_SECONDS = 6


class Bus:
    """Wraps the parts of oslo.messaging that `Client` and `Publisher` use."""

    def __init__(self, transport: str | cfg.ConfigOpts) -> None:
        self._conf = _empty_conf() if isinstance(transport, str) else transport
        self._url = url = rpc_url(self._conf, transport if isinstance(transport, str) else None)
        self._transport = create_transport(self._conf, url)
        self._exchange = _control_exchange(self._conf)
        # The first try may only find that the old connection is dead. Each broker then gets one.
        self._retries = len(url.hosts) + 1
        self._rpc = oslo_messaging.get_rpc_client(self._transport, oslo_messaging.Target())
        self._servers: list[Any] = []
        self._has_connected = False

    def setting(self, group: str, option: cfg.Opt) -> Any:
        """Read an option, which the caller's ConfigOpts may or may not know already."""
        register(self._conf, group, [option])
        return self._conf[group][option.dest]

    def call(
        self, method: str, arguments: dict[str, Any], context: dict[str, Any], **target: Any
    ) -> Any:
        self._check_connection(target["topic"])
        with _translated_errors():
            return self._prepare(target).call(context, method, **arguments)

    def fanout(self, method: str, arguments: dict[str, Any], **target: Any) -> None:
        with _translated_errors():
            fanout(self._prepare({}), method, arguments, **target)

    def listen(self, topic: str, name: str, endpoints: list[Any]) -> Address:
        """Serves the endpoints on another thread until `close`, and returns where."""
        self._has_connected = False
        self._check_connection(topic)
        server = oslo_messaging.get_rpc_server(
            self._transport,
            oslo_messaging.Target(exchange=self._exchange, topic=topic, server=name),
            endpoints,
        )
        server.start(override_pool_size=1)
        self._servers.append(server)
        return Address(self._exchange, topic, name)

    def queue_state(self, topic: str) -> tuple[int, int]:
        """Returns how many calls wait in the topic's queue, and how many servers read it."""
        with _translated_errors():
            return broker.queue_state(self._conf, topic, self._url)

    def close(self) -> None:
        # oslo.messaging cannot stop while it reconnects, so we wait for it only until a deadline.
        closer = threading.Thread(target=self._release, daemon=True)
        closer.start()
        closer.join(_CLOSE_SECONDS)

    def _release(self) -> None:
        with contextlib.suppress(SchedulerUnavailable), _translated_errors():
            while self._servers:
                server = self._servers.pop()
                server.stop()
                server.wait()
            self._transport.cleanup()

    def _prepare(self, target: dict[str, Any]) -> Any:
        return self._rpc.prepare(exchange=self._exchange, retry=self._retries, **target)

    def _check_connection(self, topic: str) -> None:
        """Raises SchedulerUnavailable if the broker cannot be reached.

        oslo.messaging retries for ever when it opens a connection to listen on, as it does for a
        call's reply. A cast gives up, so one is sent first, to a server that does not exist.
        """
        if not self._has_connected:
            with _translated_errors():
                self._prepare({"topic": topic, "server": "connection-check"}).cast({}, "ping")
            self._has_connected = True


class BusUser:
    """Owns a `Bus`, and closes it at the end of a `with` block."""

    def __init__(self, transport: str | cfg.ConfigOpts) -> None:
        self._bus = Bus(transport)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._bus.close()


def _empty_conf() -> cfg.ConfigOpts:
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[], default_config_dirs=[])
    return conf


def _control_exchange(conf: cfg.ConfigOpts) -> str:
    """Returns the configured exchange. The default is Nova's, not that of oslo.messaging."""
    location = conf.get_location("control_exchange")
    is_unset = location is None or location.location is cfg.Locations.opt_default
    return "nova" if is_unset else str(conf.control_exchange)


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except oslo_messaging.RemoteError as error:
        raise _from_remote_error(str(error.exc_type), str(error.value)) from None
    except oslo_messaging.MessagingTimeout:
        raise SchedulerUnavailable("No worker answered in time.") from None
    except (
        oslo_messaging.MessagingException,
        kombu.exceptions.KombuError,
        amqp.exceptions.AMQPError,
        OSError,
    ) as error:
        raise SchedulerUnavailable(f"Cannot use the message broker: {error}") from error


def _from_remote_error(name: str, text: str) -> SchedulerError:
    """Rebuilds a worker's exception from its class name and text, which are all that RPC sends."""
    if name == NoValidHost.__name__:
        return NoValidHost.from_message(text)
    if name == oslo_messaging.UnsupportedVersion.__name__:
        return SchedulerError(
            "The program that answered does not know this call. If nova-scheduler is still "
            f"running, stop it. Otherwise upgrade the workers. ({name}: {text})"
        )
    for known in SchedulerError.__subclasses__():
        if known.__name__ == name:
            return known(text)
    return SchedulerError(f"{name}: {text}")
