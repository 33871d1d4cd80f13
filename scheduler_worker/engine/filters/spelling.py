"""Finds the name that was probably meant by a misspelt one. This module does not load numpy."""

from collections.abc import Collection, Iterable

import os_resource_classes
import os_traits

from scheduler_worker.model.text import closest
from scheduler_worker.model.value import Value

# A standard name is never taken for a typo, however much it looks like another name.
_STANDARD = frozenset({*os_traits.get_traits(), *os_resource_classes.STANDARDS})
_MAX_SUGGESTIONS = 3


class Suggestion(Value, frozen=True):
    given: str
    meant: str


def suggest(names: Iterable[str], known: Collection[str]) -> list[Suggestion]:
    """Return a suggestion for each name that is unknown but like a known one, up to a few."""
    unknown = sorted(name for name in names if name not in known and name not in _STANDARD)
    return [
        Suggestion(name, meant)
        for name in unknown[:_MAX_SUGGESTIONS]
        if (meant := closest(name, known) or _loose_match(name, known))
    ]


def did_you_mean(suggestions: Iterable[Suggestion]) -> str:
    """Return a question for each suggestion. Each begins with a space, to follow a sentence."""
    return "".join(f" Did you mean {each.meant!r} for {each.given!r}?" for each in suggestions)


def _loose_match(name: str, known: Collection[str]) -> str | None:
    """Return a known name that is `name` with a prefix, or that differs in one letter."""
    name = name.casefold()
    for each in sorted(known):
        other = each.casefold()
        is_typo = len(name) == len(other) > 3 and sum(map(str.__ne__, name, other)) == 1
        if is_typo or other.endswith(f"_{name}"):
            return each
    return None
