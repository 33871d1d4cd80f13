"""Lets slow work say how far it has come, without knowing whether anybody is watching.

`scheduler-manage` shows these tasks on a terminal. In a worker nobody watches, and they cost next
to nothing.
"""

import contextlib
import contextvars
import dataclasses
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from scheduler_worker.model.priority import give_way

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Task:
    """A piece of work that is under way. Whoever does it keeps `done` up to date."""

    title: str
    # This is None if it is not known how much there is to do.
    total: int | None = None
    done: int = 0
    began_at: float = dataclasses.field(default_factory=time.monotonic)


class Watcher:
    """Knows the tasks that are under way, the outermost first. A subclass shows them."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []

    def hidden(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


# A new thread starts with no watcher, so only the work of a command's main thread is shown.
watcher = contextvars.ContextVar[Watcher | None]("watcher", default=None)


@contextlib.contextmanager
def task(title: str, total: int | None = None) -> Iterator[Task]:
    tasks = watching.tasks if (watching := watcher.get()) else []
    tasks.append(new := Task(title, total))
    try:
        yield new
    finally:
        tasks.remove(new)


def over(items: Collection[T], title: str) -> Iterator[T]:
    """Yields the items, and counts each as done when the next is asked for.

    In a worker, calls go first between two items.
    """
    with task(title, len(items)) as counted:
        for item in items:
            yield item
            counted.done += 1
            give_way()


def hidden() -> contextlib.AbstractContextManager[None]:
    """Within the block, the terminal is free for output, a question or another program."""
    return watching.hidden() if (watching := watcher.get()) else contextlib.nullcontext()
