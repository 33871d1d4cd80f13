"""Look-ups from a name to the few things that carry it."""

from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Index(Generic[K, T]):
    """A multimap. Nearly every key has one entry, and a tuple is the smallest holder."""

    def __init__(self) -> None:
        self._entries: dict[K, tuple[T, ...]] = {}

    def __getitem__(self, key: K) -> tuple[T, ...]:
        return self._entries.get(key, ())

    def add(self, key: K, entry: T) -> None:
        self._entries[key] = (*self._entries.get(key, ()), entry)

    def remove(self, key: K, entry: T) -> None:
        rest = tuple(other for other in self[key] if other is not entry)
        if rest:
            self._entries[key] = rest
        else:
            self._entries.pop(key, None)
