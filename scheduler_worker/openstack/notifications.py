"""nova-scheduler's `select_destinations` notifications, for whatever listens to them today."""

import logging
from collections.abc import Callable
from typing import Any

import oslo_messaging as messaging
from oslo_config import cfg
from oslo_messaging import opts

from scheduler_worker.model.decision import Decision
from scheduler_worker.model.request import Request
from scheduler_worker.openstack import payloads

LOG = logging.getLogger(__name__)

_SECTION = "oslo_messaging_notifications"

Select = Callable[[Request], Decision]
_Channel = tuple[messaging.Notifier, Callable[[dict[str, Any]], Any]]


def notifying(conf: cfg.ConfigOpts, select: Select) -> Select:
    """`select` with a notification before it and, on success, after. As it is, if none are on."""
    channels = _channels(conf)
    if not channels:
        return select

    def select_and_notify(request: Request) -> Decision:
        _notify(channels, "start", request)
        decision = select(request)
        _notify(channels, "end", request)
        return decision

    return select_and_notify


def _channels(conf: cfg.ConfigOpts) -> list[_Channel]:
    for section, library_options in opts.list_opts():
        if section == _SECTION:
            conf.register_opts(library_options, section)
    if set(conf[_SECTION].driver) <= {"noop", ""}:
        return []
    bus = messaging.get_notification_transport(conf)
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


def _notify(channels: list[_Channel], phase: str, request: Request) -> None:
    if request.nova_spec is None:
        return
    context = {
        "request_id": request.request_id,
        "project_id": request.project_id,
        "user_id": request.user_id,
    }
    for notifier, payload_of in channels:
        try:
            event = f"scheduler.select_destinations.{phase}"
            notifier.info(context, event, payload_of(request.nova_spec))
        except Exception:  # a selection matters more than the news of it
            LOG.exception("Cannot send the %s notification", phase)
