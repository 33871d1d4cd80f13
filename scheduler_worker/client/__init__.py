"""Ask the scheduler for hosts with a `Client`, and tell it about them with a `Publisher`.

The names below are public. The modules that hold them are not.
"""

from scheduler_worker.client.caller import Client, Selection
from scheduler_worker.client.publisher import Publisher
from scheduler_worker.client.request import Group, Request
from scheduler_worker.model.errors import (
    AllocationUpdateFailed,
    ConfigError,
    InvalidRequest,
    NoValidHost,
    PluginFailed,
    SchedulerError,
    SchedulerHostFilterNotFound,
    SchedulerUnavailable,
    UnsupportedPolicyException,
)

__all__ = [
    "AllocationUpdateFailed",
    "Client",
    "ConfigError",
    "Group",
    "InvalidRequest",
    "NoValidHost",
    "PluginFailed",
    "Publisher",
    "Request",
    "SchedulerError",
    "SchedulerHostFilterNotFound",
    "SchedulerUnavailable",
    "Selection",
    "UnsupportedPolicyException",
]
