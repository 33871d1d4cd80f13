"""Look-ups from a name to the few things that carry it."""

from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Index(Generic[K, T]):
    """A multimap of anything but tuples.

    Nearly every key has one entry, which is kept bare: a holder for each of a million instances
    would take memory, and the garbage collector's time.
    """

    def __init__(self) -> None:
        self._entries: dict[K, T | tuple[T, ...]] = {}

    def __getitem__(self, key: K) -> tuple[T, ...]:
        found = self._entries.get(key, ())
        return found if isinstance(found, tuple) else (found,)

    def add(self, key: K, entry: T) -> None:
        self._entries[key] = (*self[key], entry) if key in self._entries else entry

    def remove(self, key: K, entry: T) -> None:
        rest = () if self._entries.get(key) is entry else self[key]
        if rest := tuple(other for other in rest if other is not entry):
            self._entries[key] = rest if len(rest) > 1 else rest[0]
        else:
            self._entries.pop(key, None)
