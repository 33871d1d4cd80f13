"""A secondary index, such as from an instance's UUID to the nodes that have the instance."""

from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T", bound=Hashable)


class Index(Generic[K, T]):
    """A multimap that keeps the entries of each key in the order in which they were added.

    Nearly every key has a single entry, which is stored without a container. A container for each
    of a million instances would cost memory and the garbage collector's time.
    """

    def __init__(self) -> None:
        self._entries: dict[K, T | dict[T, None]] = {}

    def __getitem__(self, key: K) -> tuple[T, ...]:
        found = self._entries.get(key)
        if found is None:
            return ()
        return tuple(found) if isinstance(found, dict) else (found,)

    def add(self, key: K, entry: T) -> None:
        found = self._entries.setdefault(key, entry)
        if isinstance(found, dict):
            found[entry] = None
        elif found != entry:
            self._entries[key] = {found: None, entry: None}

    def remove(self, key: K, entry: T) -> None:
        found = self._entries.get(key)
        if isinstance(found, dict):
            found.pop(entry, None)
            if len(found) == 1:
                (self._entries[key],) = found
        elif found == entry:
            del self._entries[key]
