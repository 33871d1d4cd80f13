"""Work that is done a portion at a time, so that a long job never delays what has just changed."""

import itertools
from collections.abc import Iterable, Set


class Backlog:
    """Names waiting to be read, each at most once, the urgent ones first."""

    def __init__(self) -> None:
        self._urgent: dict[str, None] = {}
        self._ordinary: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._urgent or self._ordinary)

    @property
    def urgent(self) -> Set[str]:
        return self._urgent.keys()

    def add(self, names: Iterable[str], *, urgent: bool) -> None:
        (self._urgent if urgent else self._ordinary).update(dict.fromkeys(names))

    def peek(self, count: int) -> list[str]:
        return list(
            dict.fromkeys(itertools.islice(itertools.chain(self._urgent, self._ordinary), count))
        )

    def discard(self, name: str) -> None:
        self._urgent.pop(name, None)
        self._ordinary.pop(name, None)

    def postpone_first(self) -> None:
        """Send a name that failed to the back, in case the fault is its own."""
        for name in self.peek(1):
            lane = self._urgent if name in self._urgent else self._ordinary
            lane[name] = lane.pop(name)
