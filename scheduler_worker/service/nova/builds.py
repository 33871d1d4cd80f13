"""Behind Nova, an overdue claim ends only when a bridge says that Nova has done with its instance.

A build may wait for hours for its turn on a host, and no report lists it meanwhile. Placement
keeps its CPUs and RAM, but only the claim keeps its NUMA cells, devices and place in a group.
"""

import time
from collections.abc import Callable, Mapping

from scheduler_worker.model.records import Claim
from scheduler_worker.service.scheduler import Scheduler
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft

# Asks a bridge which of these instances Nova is building or moving. It may leave some out.
AskBridge = Callable[[list[str]], Mapping[str, bool]]

_PER_QUESTION = 1000


def settle_overdue_claims(scheduler: Scheduler, ask: AskBridge) -> None:
    """Renew or end the claims that the bridge can speak for. Raises SchedulerUnavailable."""
    bridges = scheduler.bridges
    if bridges.heard_at is None or bridges.are_silent:
        return

    overdue = scheduler.owner.run(_overdue_outside, bridges.silent_cells)[:_PER_QUESTION]
    if not overdue:
        return
    is_under_way = ask(sorted({claim.instance_uuid for claim in overdue}))
    if going_on := [uuid for uuid, answer in is_under_way.items() if answer]:
        scheduler.renew(going_on)
    if over := {claim.id for claim in overdue if is_under_way.get(claim.instance_uuid) is False}:
        # The build may have succeeded just now, and its report must then confirm the claim.
        bridges.refresh(time.monotonic())
        scheduler.committer.run(_end_if_still_overdue, over)


def _overdue_outside(cache: HostCache, now: float, silent_cells: frozenset[str]) -> list[Claim]:
    return [
        claim
        for claim in cache.claims.awaiting_nova(now)
        if not (node := cache.fleet.get(claim.node_key))
        or node.report.facts.cell_uuid not in silent_cells
    ]


def _end_if_still_overdue(draft: Draft, claim_ids: set[str]) -> None:
    claims = draft.cache.claims
    claims.lapse([claim for claim in claims.awaiting_nova(draft.now) if claim.id in claim_ids])
