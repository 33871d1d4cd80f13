"""The calls that operators and their tools make."""

import contextlib
from typing import Any

from oslo_messaging import Target

from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.rpc.endpoints.nova_api import Context
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.wire.objects import parse
from scheduler_worker.wire.request import RequestReader


class OperationsApi:
    target = Target(namespace="worker", version="1.0")

    def __init__(self, scheduler: Scheduler, reader: RequestReader) -> None:
        self._scheduler = scheduler
        self._reader = reader

    def status(self, context: Context) -> dict[str, Any]:
        with contextlib.suppress(SchedulerUnavailable):  # the cache is worth showing regardless
            self._scheduler.sync()
        return self._scheduler.status()

    def release_claims(self, context: Context, instance_uuids: Any) -> int:
        return self._scheduler.release(parse(instance_uuids, list[str], "instance_uuids"))
