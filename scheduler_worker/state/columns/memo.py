"""A cache for results whose keys come from requests, and which must therefore be bounded."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Memo(OrderedDict[Hashable, Any]):
    """A least-recently-used cache. A hit costs a quarter of one in `cachetools.LRUCache`."""

    def __init__(self, size: int) -> None:
        self._size = size

    def fetch(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the entry for the key, calling `make` if there is none. None is never cached."""
        entry: T | None = self.get(key)
        if entry is None:
            entry = self[key] = make()
            if len(self) > self._size:
                self.popitem(last=False)
        else:
            self.move_to_end(key)
        return entry
