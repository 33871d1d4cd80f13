"""`renew_claims`, for a caller whose builds take long."""

from typing import Any

from oslo_messaging import Target

from scheduler_worker.model.parsing import parse
from scheduler_worker.service.api.nova_api import Context
from scheduler_worker.service.scheduler import Scheduler


class ClaimsApi:
    target = Target(namespace="worker", version="1.2")

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def renew_claims(self, context: Context, instance_uuids: Any) -> list[str]:
        """Returns the instances that still have their room."""
        return self._scheduler.renew(parse(instance_uuids, list[str], "instance_uuids"))
