"""Work that a caller need not wait for, put off until its reply has been sent."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from scheduler_worker.model.priority import in_slices

Job = Callable[[], None]

_jobs: contextvars.ContextVar[list[Job] | None] = contextvars.ContextVar("jobs", default=None)


def after_reply(job: Job) -> None:
    """Run the job on this thread once the reply has been sent or, outside a call, at once."""
    if (jobs := _jobs.get()) is None:
        job()
    else:
        jobs.append(job)


@contextlib.contextmanager
def replying() -> Iterator[None]:
    jobs: list[Job] = []
    token = _jobs.set(jobs)
    try:
        yield
    finally:
        _jobs.reset(token)
    for _ in in_slices(job() for job in jobs):
        pass
