"""Says in one sentence why no host takes an instance. It is for operators, and not for tenants."""

import dataclasses

from scheduler_worker.engine.filter_chain import FilterChain
from scheduler_worker.engine.filters.inventory import ResourceFilter
from scheduler_worker.engine.guard import ask
from scheduler_worker.model.amounts import more_than
from scheduler_worker.model.refusal import FAILOVER_STEP
from scheduler_worker.planning.explain.when_empty import why_too_large
from scheduler_worker.plugin import Filter, Mask, Search


def why_none_passes(culprit: Filter, chain: FilterChain, search: Search) -> str:
    """`culprit` is the step that leaves no candidate. The search must not have been narrowed."""
    need = ask(culprit, culprit.requirement, search.request)
    if culprit.name == FAILOVER_STEP:
        return f"it would take room that is kept for a failure (step {culprit.name})."
    if not isinstance(culprit, ResourceFilter):
        needs = f"it needs {need}, and " if need else ""
        return f"{needs}step {culprit.name} refuses every host that is left for it."
    if lack := why_too_large(culprit, search, _eligible(chain, search)):
        return (
            f"it needs {need}, and no host that it may use {lack}, even when empty "
            f"(step {culprit.name})."
        )
    earlier = chain.steps[: chain.steps.index(culprit)]
    chain.only(earlier.__contains__).narrow(search)
    most = culprit.resource_usage(search.fleet).largest[search.candidates].max(initial=0)
    free = more_than(culprit.resource, most)
    return f"it needs {need}, and no host that it may use has {free} free (step {culprit.name})."


def _eligible(chain: FilterChain, search: Search) -> Mask:
    return chain.eligible(dataclasses.replace(search, memo={}))
