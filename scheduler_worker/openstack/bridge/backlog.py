"""A queue of work that is done in portions, so that a long job does not delay recent changes."""

import itertools
from collections.abc import Iterable, Set


class Backlog:
    """The names of hosts or nodes that wait to be read, each once, with the urgent ones first."""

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
        """Returns up to `count` names. They stay in the backlog until they are discarded."""
        return list(
            dict.fromkeys(itertools.islice(itertools.chain(self._urgent, self._ordinary), count))
        )

    def discard(self, name: str) -> None:
        self._urgent.pop(name, None)
        self._ordinary.pop(name, None)

    def postpone_first(self) -> None:
        """Moves the first name to the back after a failure, in case that name caused it."""
        for name in self.peek(1):
            waiting = self._urgent if name in self._urgent else self._ordinary
            waiting[name] = waiting.pop(name)
