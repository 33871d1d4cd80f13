"""What a request may have meant by a zone, scope, trait or resource class that no host has."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import os_resource_classes
import os_traits

from scheduler_worker.model.text import closest

if TYPE_CHECKING:  # `host list` has no use for numpy
    from scheduler_worker.plugin import Search

# These are spelt right, however like another they look.
_STANDARD = frozenset({*os_traits.get_traits(), *os_resource_classes.STANDARDS})
_GUESSES = 3


def for_step(step: str, search: "Search") -> str:
    """What to add to a refusal by the always-on check of this name. Often nothing."""
    request, fleet = search.request, search.fleet
    if step == "zone" and request.availability_zone:
        return guess([request.availability_zone], frozenset().union(*fleet.by_zones.values))
    if step == "traits":
        return guess(request.demand.required_traits, frozenset().union(*fleet.by_traits.values))
    return guess([step], fleet.resource_classes) if step in request.demand.resources else ""


def guess(names: Iterable[str], known: Collection[str]) -> str:
    unknown = sorted(name for name in names if name not in known and name not in _STANDARD)
    return "".join(
        f" Did you mean {meant!r} for {name!r}?"
        for name in unknown[:_GUESSES]
        if (meant := closest(name, known) or _less_close(name, known))
    )


def _less_close(name: str, known: Collection[str]) -> str | None:
    """A name that lacks its prefix, or a short one with a wrong letter."""
    name = name.casefold()
    for each in sorted(known):
        other = each.casefold()
        is_slip = len(name) == len(other) > 3 and sum(map(str.__ne__, name, other)) == 1
        if is_slip or other.endswith(f"_{name}"):
            return each
    return None
