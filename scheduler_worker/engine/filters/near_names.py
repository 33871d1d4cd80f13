"""Suggests what was meant by a zone, scope, trait or resource class that no host has."""

from scheduler_worker.engine.filters.destination import ZoneCheck
from scheduler_worker.engine.filters.inventory import TraitCheck
from scheduler_worker.engine.filters.spelling import Suggestion, did_you_mean, suggest
from scheduler_worker.model.decision import Decision
from scheduler_worker.plugin import Search


def for_tenant(step: str, search: Search) -> str:
    """Return the questions to add to a refusal by this step, or an empty string."""
    return did_you_mean(_public_suggestions(step, search))


def for_operator(decision: Decision, search: Search) -> str | None:
    """Return the decision's refusal, if any, with suggestions that only operators may see."""
    if decision.refusal is None:
        return None
    return f"{decision.refusal}{did_you_mean(_private_suggestions(_last_step(decision), search))}"


def suggestions(decision: Decision, search: Search) -> list[Suggestion]:
    """Return, as data, all the suggestions that `for_operator` puts into words."""
    if decision.refusal is None:
        return []
    step = _last_step(decision)
    return _public_suggestions(step, search) + _private_suggestions(step, search)


def _last_step(decision: Decision) -> str | None:
    return decision.steps[-1].name if decision.steps else None


def _public_suggestions(step: str | None, search: Search) -> list[Suggestion]:
    """Only zones are suggested to tenants, because they may list no other such names."""
    zone = search.request.availability_zone
    if step == ZoneCheck.name and zone:
        return suggest([zone], frozenset().union(*search.fleet.by_zones.values))
    return []


def _private_suggestions(step: str | None, search: Search) -> list[Suggestion]:
    request, fleet = search.request, search.fleet
    if step == TraitCheck.name:
        return suggest(request.demand.required_traits, frozenset().union(*fleet.by_traits.values))
    # The check of a resource has the name of its resource class.
    if step and step in request.demand.resources:
        return suggest([step], fleet.resource_classes)
    # A scope that no host has is refused before any step has counted the hosts.
    if step is None and request.group and request.group.scope:
        keys = fleet.categories("scopes", lambda node: frozenset(node.metadata)).values
        return suggest([request.group.scope], {"host", "availability_zone"}.union(*keys))
    return []
