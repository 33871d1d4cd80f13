"""Lets callers that wait together share one call to Placement."""

import dataclasses
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# A batch waits no longer for a free lane. So a Placement with many processes gets many calls at
# once, and one call that hangs holds up no other.
GATHER_SECONDS = 0.25
# A batch waits no longer for an earlier one that has some of its keys.
CONFLICT_SECONDS = 2.0
_LONGEST_LINGER = 0.16
# Calls have this many threads by default, so a batch never waits for one.
_THREADS = 64


@dataclasses.dataclass(eq=False)
class _Batch(Generic[Item, Result]):
    items: list[Item] = dataclasses.field(default_factory=list)
    keys: set[str] = dataclasses.field(default_factory=set)
    outcome: Future[Result] = dataclasses.field(default_factory=Future)


class Batcher(Generic[Item, Result]):
    """Sends an item at once if fewer than `lanes` calls are under way. Otherwise items gather.

    `fits` says whether an item may join those that have gathered. The callers that shared a call
    tend to come back in a burst, so the next batch waits `linger` seconds for each of them, unless
    it fills up first. A lone caller never waits. Any thread may use it.
    """

    def __init__(
        self,
        send: Callable[[list[Item]], Result],
        lanes: int,
        fits: Callable[[Item, list[Item]], bool] = lambda item, others: True,
        linger: float = 0,
    ) -> None:
        self._send, self._lanes, self._fits = send, lanes, fits
        self._linger, self._pause = linger, 0.0
        self._threads = ThreadPoolExecutor(_THREADS, "placement")
        self._changed = threading.Condition()
        self._gathering: _Batch[Item, Result] | None = None
        self._under_way: list[_Batch[Item, Result]] = []

    def submit(self, item: Item, keys: Iterable[str] = ()) -> Future[Result]:
        """Returns the outcome of a call that has the item, and that begins after this moment.

        Batches that have a key in common take turns.
        """
        with self._changed:
            batch = self._gathering
            if batch is None or not self._fits(item, batch.items):
                batch = self._gathering = _Batch()
                batch.outcome = self._threads.submit(self._send_in_turn, batch)
                self._changed.notify_all()
            batch.items.append(item)
            batch.keys.update(keys)
            return batch.outcome

    def _send_in_turn(self, batch: _Batch[Item, Result]) -> Result:
        with self._changed:
            self._changed.wait_for(lambda: self._gathering is not batch, self._pause)
            self._changed.wait_for(lambda: len(self._under_way) < self._lanes, GATHER_SECONDS)
            self._changed.wait_for(
                lambda: all(batch.keys.isdisjoint(other.keys) for other in self._under_way),
                CONFLICT_SECONDS,
            )
            if self._gathering is batch:
                self._gathering = None
            self._under_way.append(batch)
            self._pause = min(self._linger * (len(batch.items) - 1), _LONGEST_LINGER)
        try:
            return self._send(batch.items)
        finally:
            with self._changed:
                self._under_way.remove(batch)
                self._changed.notify_all()
