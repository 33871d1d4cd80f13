"""What a request may have meant by a zone, scope, trait or resource class that no host has."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import os_resource_classes
import os_traits

from scheduler_worker.model.text import closest

if TYPE_CHECKING:  # `host list` has no use for numpy
    from scheduler_worker.model.decision import Decision
    from scheduler_worker.plugin import Search

# These are spelt right, however like another they look.
_STANDARD = frozenset({*os_traits.get_traits(), *os_resource_classes.STANDARDS})
_GUESSES = 3


def for_tenant(step: str, search: "Search") -> str:
    """What to add to a refusal by this step. Zones are the only names that tenants may list."""
    zone = search.request.availability_zone
    if step == "zone" and zone:
        return guess([zone], frozenset().union(*search.fleet.by_zones.values))
    return ""


def for_operator(decision: "Decision", search: "Search") -> str | None:
    """The decision's refusal, with guesses at names that only operators may learn."""
    if decision.refusal is None:
        return None
    step = decision.steps[-1].name if decision.steps else None
    return f"{decision.refusal}{_private_guess(step, search)}"


def _private_guess(step: str | None, search: "Search") -> str:
    request, fleet = search.request, search.fleet
    if step == "traits":
        return guess(request.demand.required_traits, frozenset().union(*fleet.by_traits.values))
    if step and step in request.demand.resources:
        return guess([step], fleet.resource_classes)
    if step is None and request.group and request.group.scope:
        keys = fleet.categories("scopes", lambda node: frozenset(node.metadata)).values
        return guess([request.group.scope], {"host", "availability_zone"}.union(*keys))
    return ""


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
