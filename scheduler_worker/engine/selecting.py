"""What `select_destinations` does to a draft."""

from msgspec.structs import replace

from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.drivers.driver import Driver
from scheduler_worker.engine.holds.offers import bind
from scheduler_worker.model.decision import Decision, Selection
from scheduler_worker.model.errors import NoValidHost, SchedulerUnavailable
from scheduler_worker.model.records import Claim
from scheduler_worker.model.request import Request
from scheduler_worker.state.claims import attempts
from scheduler_worker.state.draft import Draft


def select(driver: Driver, draft: Draft, request: Request, attempt_id: str) -> Decision:
    """Place all of the request's instances in the draft or, if refused, none."""
    standing = _standing_answers(driver, draft, request)
    if not standing:
        return _decide(driver, draft, request, attempt_id)

    others = tuple(uuid for uuid in request.instance_uuids if uuid not in standing)
    decision = Decision()
    if others:
        decision = _decide(driver, draft, replace(request, instance_uuids=others), attempt_id)
        if decision.refusal is not None:
            return decision
    expires_at = draft.now + draft.cache.fleet.settings.claim_ttl
    still_open = [claim for claim, _ in standing.values() if not claim.is_confirmed]
    draft.remove(still_open)
    draft.add([attempts.joined(claim, attempt_id, expires_at) for claim in still_open])
    answers = dict(zip(others, decision.selections, strict=True))
    answers |= {uuid: (selection,) for uuid, (_, selection) in standing.items()}
    return replace(decision, selections=tuple(answers[uuid] for uuid in request.instance_uuids))


def _decide(driver: Driver, draft: Draft, request: Request, attempt_id: str) -> Decision:
    try:
        request = bind(driver, draft, request)
    except NoValidHost as refusal:
        return Decision(refusal=refusal.reason)
    with Booking(draft, request, attempt_id) as booking:
        decision = driver.decide(booking)
        if decision.refusal is None:
            booking.accept()
    return decision


def _standing_answers(
    driver: Driver, draft: Draft, request: Request
) -> dict[str, tuple[Claim, Selection]]:
    """By instance, what the same request got before and this worker is in no position to change."""
    cache = draft.cache
    claims = [claim for uuid in request.instance_uuids for claim in cache.claims.of_instance(uuid)]
    if not claims or request.is_rebuild:
        return {}
    booking = Booking(draft, replace(request, offered_nodes=None))
    chain, search = driver.chain(booking.request), driver.search(booking)
    eligible = None
    standing = {}
    for claim in sorted(claims, key=lambda claim: claim.created_at):
        if claim.request_digest != booking.digest or claim.node_key in request.refused_nodes:
            continue
        if claim.is_confirmed and request.destination.cell_uuid:
            continue  # Nova asks for each move of an instance in the same words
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
        standing[claim.instance_uuid] = (
            claim,
            replace(selection, allocation_request=claim.allocation),
        )
    return standing
