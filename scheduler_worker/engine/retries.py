"""A repeated call gets the answer that it got before, where a new decision could be wrong."""

from typing import NamedTuple

from msgspec.structs import replace

from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.drivers.driver import Driver
from scheduler_worker.model.decision import Decision, Selection
from scheduler_worker.model.errors import SchedulerUnavailable
from scheduler_worker.model.records import Claim
from scheduler_worker.model.request import Request
from scheduler_worker.state.claims import attempts
from scheduler_worker.state.draft import Draft


class EarlierAnswer(NamedTuple):
    claim: Claim
    selection: Selection


def repeat(
    answered: dict[str, EarlierAnswer],
    draft: Draft,
    request: Request,
    attempt_id: str,
    rest: Decision,
) -> Decision:
    """Adds this attempt to the claims of the earlier answers, and returns the whole decision.

    `rest` is the decision on the request's other instances.
    """
    expires_at = draft.now + draft.cache.fleet.settings.claim_ttl
    still_open = [claim for claim, _ in answered.values() if not claim.is_confirmed]
    draft.remove(still_open)
    draft.add([attempts.joined(claim, attempt_id, expires_at) for claim in still_open])
    others = iter(rest.selections)
    selections = tuple(
        (answered[uuid].selection,) if uuid in answered else next(others)
        for uuid in request.instance_uuids
    )
    return replace(rest, selections=selections)


def earlier_answers(driver: Driver, draft: Draft, request: Request) -> dict[str, EarlierAnswer]:
    """Returns, by instance, the earlier answers to this request that must be given again.

    An answer is repeated if our report of its node is older than the one that it was decided on. It
    is also repeated if its room has been allocated or reported and the node is still eligible. Any
    other instance is decided afresh.
    """
    cache = draft.cache
    claims = [claim for uuid in request.instance_uuids for claim in cache.claims.of_instance(uuid)]
    if not claims or request.is_rebuild:
        return {}
    booking = Booking(draft, replace(request, offered_nodes=None))
    chain, search = driver.chain(booking.request), booking.search()
    eligible = None
    answered = {}
    for claim in sorted(claims, key=lambda claim: claim.created_at):
        if claim.request_digest != booking.digest or claim.node_key in request.refused_nodes:
            continue
        if claim.is_confirmed and request.destination.cell_uuid:
            # Nova words every move of an instance alike, so this is a new move and not a retry.
            continue
        if not (node := cache.fleet.get(claim.node_key)):
            if claim.is_confirmed:
                continue
            raise SchedulerUnavailable("The instance has a claim on a host that has yet to report.")
        if not attempts.report_predates_claim(claim, node):
            # A node that counts the instance already may look too full for it.
            if not (claim.is_confirmed or claim.allocation or claim.resources_seen_at):
                continue
            if eligible is None:
                eligible = chain.eligible(search)
            if not eligible[node.row]:
                continue
        selection = driver.selection(node, chain, search)
        answered[claim.instance_uuid] = EarlierAnswer(
            claim,
            replace(selection, allocation_request=claim.allocation),
        )
    return answered
