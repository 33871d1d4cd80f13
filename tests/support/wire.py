"""The messages in tests/data/wire, recorded from a real Nova cloud."""

import json
from pathlib import Path

from scheduler_worker.bus.wire.instances import InstanceWriter
from scheduler_worker.bus.wire.listing import plain, write_report

DIRECTORY = Path(__file__).parents[1] / "data" / "wire"


def load(name):
    """A fresh copy of one recording."""
    return json.loads((DIRECTORY / f"{name}.json").read_text())


def arguments(name):
    """The keyword arguments of a recorded call or cast."""
    return load(name)["request"]["args"]


def context(name):
    """The request context of a recorded call or cast, as an endpoint receives it."""
    prefix = "_context_"
    message = load(name)["request"]
    return {key.removeprefix(prefix): message[key] for key in message if key.startswith(prefix)}


def result(name):
    """What nova-scheduler answered to a recorded call."""
    return load(name)["reply"]["result"]


def fields(nova_object):
    return nova_object["nova_object.data"]


def opened(message):
    """Not by its `payload`: a worker that has run in this process gave kombu its own decoder."""
    return json.loads(json.loads(message.body)["oslo.message"])


def as_sent(report):
    """A `HostReport` as the plain JSON that a host would send."""
    return plain(write_report(report, InstanceWriter()))
