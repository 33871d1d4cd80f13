"""A cache whose keys requests may choose, and which is therefore bounded."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Memo(OrderedDict[Hashable, Any]):
    """Drops what was fetched longest ago. cachetools does too, at four times the cost of a hit."""

    def __init__(self, size: int) -> None:
        self._size = size

    def fetch(self, key: Hashable, make: Callable[[], T]) -> T:
        entry: T | None = self.get(key)
        if entry is None:
            entry = self[key] = make()
            if len(self) > self._size:
                self.popitem(last=False)
        else:
            self.move_to_end(key)
        return entry
