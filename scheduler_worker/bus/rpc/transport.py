"""oslo.messaging's RabbitMQ transport, with the defaults that a scheduler needs."""

import contextlib
import contextvars
import functools
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import oslo_messaging
from oslo_config import cfg
from oslo_messaging import opts

from scheduler_worker.bus.rpc import tls
from scheduler_worker.conf import check_value, register
from scheduler_worker.model.errors import ConfigError, OptionFault
from scheduler_worker.model.throttle import Throttle

RABBIT = "oslo_messaging_rabbit"

_BAD_URL = "must look like rabbit://USER:PASSWORD@HOST:PORT/VIRTUAL_HOST"
_DEFAULTS: dict[str | None, dict[str, Any]] = {
    None: {"control_exchange": "nova"},
    RABBIT: {
        # A backlog stays in the broker, and only this many casts can stand before a call.
        "rabbit_qos_prefetch_count": 32,
        # The longest pause between tries to reach the broker.
        "rabbit_interval_max": 2,
        # How long the fanout queues of a killed worker go on filling.
        "rabbit_transient_queues_ttl": 120,
    },
}
# The library has a connection for each thread, and each learns by itself that an exchange is gone.
_FANOUT_TRIES = 3
_DRIVER_LOGGER = "oslo.messaging._drivers.impl_rabbit"

_throttle = Throttle()
_is_in_fanout = contextvars.ContextVar("is_in_fanout", default=False)


@functools.cache
def library_options() -> dict[str | None, list[cfg.Opt]]:
    return dict(opts.list_opts())


def list_opts() -> list[tuple[str | None, list[cfg.Opt]]]:
    """For oslo-config-generator: the library's options, with the defaults that we give them."""
    sections = opts.list_opts()
    for section, options in sections:
        cfg.set_defaults(options, **_DEFAULTS.get(section, {}))
    return list(sections)


def check_config(conf: cfg.ConfigOpts) -> None:
    """Register the transport's options, and raise ConfigError for those that cannot work."""
    # This registers two options, whose defaults an embedding Nova may yet change.
    oslo_messaging.TransportURL(conf)
    _register_rabbit_options(conf)
    check_options(conf, {section: library_options()[section] for section in _DEFAULTS})
    _check_tls(conf, rpc_url(conf))
    # A stream is shared with Nova, and cannot be declared with another figure.
    has_streams = rabbit_options(conf, rpc_url(conf))["rabbit_stream_fanout"]
    for section, defaults in _DEFAULTS.items():
        for name, value in defaults.items():
            if not (has_streams and name == "rabbit_transient_queues_ttl"):
                conf.set_default(name, value, section)


def _register_rabbit_options(conf: cfg.ConfigOpts) -> None:
    """Has the library register its own options, as it could not do so after our copies.

    oslo.config marks a deprecated option once it has read a value for it, and then takes the
    library's unmarked one for a clash. The unknown option in this URL stops the library as soon as
    it has registered them.
    """
    if RABBIT not in conf or "ssl" not in conf[RABBIT]:
        with contextlib.suppress(cfg.Error, ValueError):
            oslo_messaging.get_rpc_transport(conf, "rabbit:///?only_register=true")


def _check_tls(conf: cfg.ConfigOpts, url: Any) -> None:
    if faults := [OptionFault(RABBIT, *each) for each in tls.faults(rabbit_options(conf, url))]:
        raise ConfigError(*faults)


def check_options(conf: cfg.ConfigOpts, groups: Mapping[str | None, Iterable[cfg.Opt]]) -> None:
    """Register options of the library, and name those with bad values."""
    faults = []
    for group, options in groups.items():
        register(conf, group, options)
        for option in options:
            default = _DEFAULTS.get(group, {}).get(option.dest, option.default)
            if fault := check_value(conf, group, option, default):
                faults.append(fault)
    if faults:
        raise ConfigError(*faults)


def parse_url(conf: cfg.ConfigOpts, url: str | None, section: str) -> Any:
    """`url`, or else the one in `[DEFAULT]`. Raises ConfigError, which blames `section`.

    A connection that is made from the result checks the broker's certificate, if it uses TLS.
    """
    try:
        parsed = oslo_messaging.TransportURL.parse(conf, url)
    except (oslo_messaging.MessagingException, ValueError, cfg.Error):
        # The library's own words quote the password.
        raise ConfigError(OptionFault(section, "transport_url", _BAD_URL)) from None
    # These two spellings would choose a transport of kombu's own, in place of the one in `tls`.
    if parsed.transport == "kombu+amqps":
        parsed.query["ssl"] = "true"
    if parsed.transport in ("kombu+amqps", "kombu+pyamqp"):
        parsed.transport = "rabbit"
    if _is_rabbit(parsed) and _needs_system_authorities(conf, parsed.query):
        parsed.query["ssl_ca_file"] = tls.SYSTEM_AUTHORITIES
    return parsed


def check_brokers_by_default(conf: cfg.ConfigOpts) -> None:
    """Does what `parse_url` does for TLS, where a library reads the URL from `conf` by itself."""
    if _needs_system_authorities(conf, {}):
        conf.set_override("ssl_ca_file", tls.SYSTEM_AUTHORITIES, RABBIT)


def _is_rabbit(url: Any) -> bool:
    return url.transport.partition("+")[0] in ("rabbit", "kombu")


def _needs_system_authorities(conf: cfg.ConfigOpts, query: Mapping[str, str]) -> bool:
    _register_rabbit_options(conf)
    names = "ssl_ca_file", "ssl_version"
    try:
        ca_file, version = (query.get(name, conf[RABBIT][name]) for name in names)
    except cfg.Error as error:
        raise ConfigError(f"[{RABBIT}] {error}") from None
    return tls.needs_system_authorities(ca_file, version)


def rpc_url(conf: cfg.ConfigOpts, url: str | None = None) -> Any:
    """Like `parse_url`, for the one driver that is supported."""
    parsed = parse_url(conf, url, "DEFAULT")
    # The library would take an empty URL for none.
    if url == "" or not _is_rabbit(parsed):
        raise ConfigError(OptionFault("DEFAULT", "transport_url", _BAD_URL))
    # The queue manager numbers queues within a process group, so it gives two programs of one
    # machine the same names. A URL overrides the option and leaves a caller's ConfigOpts alone.
    parsed.query["use_queue_manager"] = "false"
    return parsed


def create_transport(conf: cfg.ConfigOpts, url: Any) -> Any:
    """A transport that has not connected yet, under the options as they stand."""
    try:
        transport = oslo_messaging.get_rpc_transport(conf, url)
    except (oslo_messaging.MessagingException, RuntimeError, ValueError, cfg.Error) as error:
        raise ConfigError(f"[{RABBIT}] {error}") from None
    _check_tls(conf, url)
    logging.getLogger(_DRIVER_LOGGER).addFilter(_is_not_retried)
    return transport


def open_transport(conf: cfg.ConfigOpts) -> Any:
    """A transport that has not connected yet, with a worker's defaults."""
    check_config(conf)
    return create_transport(conf, rpc_url(conf))


def rabbit_options(conf: cfg.ConfigOpts, url: Any) -> dict[str, Any]:
    """The RabbitMQ options as the library reads them: the URL's query overrides the files."""
    try:
        return {
            each.dest: each.type(url.query[each.dest])
            if each.dest in url.query
            else conf[RABBIT][each.dest]
            for each in library_options()[RABBIT]
        }
    except ValueError:
        raise ConfigError(
            OptionFault("DEFAULT", "transport_url", "has a bad value after the '?'")
        ) from None


def fanout(
    client: Any, method: str, arguments: Mapping[str, Any], context: object = None, **target: Any
) -> None:
    """Cast to every server of a topic, trying again if its exchange is missing.

    The exchange goes with its last listener, and the library declares it anew after a failure.
    """
    for tries_left in reversed(range(_FANOUT_TRIES)):
        token = _is_in_fanout.set(True)
        try:
            client.prepare(fanout=True, **target).cast(context or {}, method, **arguments)
            return
        except oslo_messaging.MessageDeliveryFailure as error:
            if not (tries_left and "NOT_FOUND" in str(error)):
                raise
        finally:
            _is_in_fanout.reset(token)


def _is_not_retried(record: logging.LogRecord) -> bool:
    """The library logs a missing exchange as "Unable to connect", but `fanout` just tries again."""
    return not (_is_in_fanout.get() and "NOT_FOUND - no exchange" in record.getMessage())


def is_worth_logging(record: logging.LogRecord) -> bool:
    """A log filter. The library writes a traceback for each bad message, at any rate."""
    if record.name == "amqp":  # py-amqp remarks on the library's way of closing a channel.
        return "during closing channel" not in record.getMessage()
    if record.levelno < logging.WARNING or not record.name.startswith(
        ("oslo.messaging", "oslo_messaging")
    ):
        return True
    if not hasattr(record, "is_worth_logging"):  # Every handler asks, so decide only once.
        record.is_worth_logging = _throttle.admits((record.pathname, record.lineno))
        if record.exc_info and record.exc_info[0]:
            record.msg, record.args = f"{record.getMessage()} ({record.exc_info[0].__name__})", ()
            record.exc_info = record.exc_text = None
    return bool(vars(record)["is_worth_logging"])
