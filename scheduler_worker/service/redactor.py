"""The rule for what is stored of a request, under a worker's plug-ins and aggregates."""

from scheduler_worker.service.redaction import Redactor, host_keys
from scheduler_worker.service.scheduler import Scheduler


def redactor_of(scheduler: Scheduler) -> Redactor:
    """It may wait for the owner of the cache, so use it on any thread but that one."""
    return Redactor(
        scheduler.engine, lambda: scheduler.owner.run(lambda cache, now: host_keys(cache))
    )
