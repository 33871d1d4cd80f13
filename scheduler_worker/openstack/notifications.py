"""nova-scheduler's `select_destinations` notifications, for whatever listens to them today."""

import logging
from collections.abc import Callable
from typing import Any, Literal

import oslo_messaging as messaging
from oslo_config import cfg

from scheduler_worker.bus.rpc import transport
from scheduler_worker.model.errors import ConfigError, OptionFault
from scheduler_worker.model.request import Request
from scheduler_worker.openstack import payloads

LOG = logging.getLogger(__name__)

SECTION = "oslo_messaging_notifications"

_Channel = tuple[messaging.Notifier, Callable[[dict[str, Any]], Any]]


class Notifications:
    """One object lasts as long as the worker, so that a reload leaves no connections behind."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        check_config(conf)
        self._channels = _channels(conf) if _are_on(conf) else []

    def send(self, phase: Literal["start", "end"], request: Request) -> None:
        """Nova sends "start" before each decision, and "end" after one that succeeds."""
        if not self._channels or request.nova_spec is None:
            return
        context = {
            "request_id": request.request_id,
            "project_id": request.project_id,
            "user_id": request.user_id,
        }
        for notifier, payload_of in self._channels:
            try:
                event = f"scheduler.select_destinations.{phase}"
                notifier.info(context, event, payload_of(request.nova_spec))
            except Exception:  # A selection matters more than the news of it.
                LOG.exception("Cannot send the %s notification", phase)


def check_config(conf: cfg.ConfigOpts) -> None:
    """Raises ConfigError. Opens no connection."""
    transport.check_options(conf, {SECTION: transport.library_options()[SECTION]})
    if _are_on(conf) and (url := conf[SECTION].transport_url):
        transport.parse_url(conf, url, SECTION)


def _are_on(conf: cfg.ConfigOpts) -> bool:
    return not set(conf[SECTION].driver) <= {"noop", ""}


def _channels(conf: cfg.ConfigOpts) -> list[_Channel]:
    url = transport.parse_url(conf, conf[SECTION].transport_url, SECTION)
    try:
        bus = messaging.get_notification_transport(conf, url)
    except messaging.DriverLoadFailure as error:
        problem = f"no driver for {error.driver!r}"
        raise ConfigError(OptionFault(SECTION, "transport_url", problem)) from None
    options = conf.notifications
    channels: list[_Channel] = []
    if options.notification_format != "versioned":
        channels.append(
            (messaging.Notifier(bus, f"scheduler.{conf.host}"), payloads.legacy_payload)
        )
    if options.notification_format != "unversioned":
        topics = options.versioned_notifications_topics
        notifier = messaging.Notifier(bus, f"nova-scheduler:{conf.host}", topics=topics)
        channels.append((notifier, payloads.versioned_payload))
    return channels
