"""Measures how badly each node would suit an instance's soft group policy."""

from scheduler_worker.engine.filters.group_scope import scope_of
from scheduler_worker.engine.filters.rules import Division, Members, closeness, division
from scheduler_worker.plugin import Column, Request, Search


def has_soft_rule(request: Request) -> bool:
    return request.group is not None and request.group.policy.is_soft


def soft_penalties(search: Search, by_aggregate: Division) -> Column:
    """Returns, for each node, the instance's soft penalty there.

    That is the number of other members in the same domain for anti-affinity, and the number in
    other domains for affinity.

    The weighers give the same order. But their scores are scaled to the candidates of one search,
    so they cannot compare a move with staying, or with the move of another instance.
    """
    group = search.request.group
    assert group
    divide = (
        by_aggregate if group.policy.is_by_aggregate else division(scope_of(search), or_host=True)
    )
    others = Members(search, group, divide)
    beside = closeness(others)
    return beside if group.policy.keeps_apart else others.occupancy.members - beside
