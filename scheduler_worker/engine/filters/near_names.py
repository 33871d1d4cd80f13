"""Suggests what was meant by a zone, scope, trait or resource class that no host has."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import os_resource_classes
import os_traits

from scheduler_worker.model.text import closest

if TYPE_CHECKING:  # These load numpy, which would slow down `host list`.
    from scheduler_worker.model.decision import Decision
    from scheduler_worker.plugin import Search

# A standard name is never taken for a typo, however much it looks like another name.
_STANDARD = frozenset({*os_traits.get_traits(), *os_resource_classes.STANDARDS})
_MAX_GUESSES = 3


def for_tenant(step: str, search: "Search") -> str:
    """Return a suggestion to add to a refusal by this step, or an empty string.

    Only zones are suggested, because they are the only such names that tenants may list.
    """
    zone = search.request.availability_zone
    if step == "zone" and zone:
        return guess([zone], frozenset().union(*search.fleet.by_zones.values))
    return ""


def for_operator(decision: "Decision", search: "Search") -> str | None:
    """Return the decision's refusal, if any, with suggestions that only operators may see."""
    if decision.refusal is None:
        return None
    step = decision.steps[-1].name if decision.steps else None
    return f"{decision.refusal}{_operator_guess(step, search)}"


def _operator_guess(step: str | None, search: "Search") -> str:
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
    """Return a "Did you mean" sentence for each misspelt name, up to a few."""
    unknown = sorted(name for name in names if name not in known and name not in _STANDARD)
    return "".join(
        f" Did you mean {meant!r} for {name!r}?"
        for name in unknown[:_MAX_GUESSES]
        if (meant := closest(name, known) or _loose_match(name, known))
    )


def _loose_match(name: str, known: Collection[str]) -> str | None:
    """Return a known name that is `name` with a prefix, or that differs in one letter."""
    name = name.casefold()
    for each in sorted(known):
        other = each.casefold()
        is_typo = len(name) == len(other) > 3 and sum(map(str.__ne__, name, other)) == 1
        if is_typo or other.endswith(f"_{name}"):
            return each
    return None
