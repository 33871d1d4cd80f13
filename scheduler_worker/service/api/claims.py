"""The calls by which our own client ends its claims early, or keeps them for longer."""

from typing import TYPE_CHECKING, Any

from oslo_messaging import Target

from scheduler_worker.model.parsing import parse
from scheduler_worker.service.api.nova_api import Context
from scheduler_worker.service.scheduler import Fate, Scheduler

if TYPE_CHECKING:
    from scheduler_worker.service.nova.claims import PlacementClaims


class ClaimsApi:
    target = Target(namespace="worker", version="1.8")

    def __init__(self, scheduler: Scheduler, placement: "PlacementClaims | None") -> None:
        self._scheduler = scheduler
        self._placement = placement

    def list_attempts(self, context: Context, instance_uuids: Any) -> list[str]:
        return self._scheduler.attempts_on(parse(instance_uuids, list[str], "instance_uuids"))

    def release_claims(self, context: Context, instance_uuids: Any, attempts: Any = None) -> int:
        """Returns how many claims have ended. `attempts` is an answer of `list_attempts`."""
        only = None if attempts is None else parse(attempts, set[str], "attempts")
        uuids = parse(instance_uuids, list[str], "instance_uuids")
        return len((self._placement or self._scheduler).release(uuids, only))

    def forget_instances(self, context: Context, instance_uuids: Any) -> dict[str, Fate]:
        return self._scheduler.forget_instances(parse(instance_uuids, list[str], "instance_uuids"))

    def renew_claims(self, context: Context, instance_uuids: Any) -> list[str]:
        """Returns the instances that still have their room."""
        return self._scheduler.renew(parse(instance_uuids, list[str], "instance_uuids"))
