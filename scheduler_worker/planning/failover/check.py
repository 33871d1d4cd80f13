"""The step `failover`: refuses what would take the reserve, and steers evacuations into it."""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from scheduler_worker.engine.booking import start_search
from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filters.base import Check
from scheduler_worker.engine.filters.steering import AmendsClaims, OpensReserve, VetoesPicks
from scheduler_worker.engine.holds.checks import offers_left
from scheduler_worker.model.holds import Slot
from scheduler_worker.model.limits import MAX_SPEC_BYTES
from scheduler_worker.model.records import Claim
from scheduler_worker.model.refusal import FAILOVER_STEP
from scheduler_worker.model.spec import Spec
from scheduler_worker.model.value import NodeKey
from scheduler_worker.planning.failover import steering
from scheduler_worker.planning.failover.kinds import Judge, lasting_part
from scheduler_worker.planning.failover.purpose import Intent, Purpose, intent_of, must_take_slot
from scheduler_worker.planning.failover.reserve import Reserve
from scheduler_worker.planning.failover.status import name_of
from scheduler_worker.plugin import Filter, HostState, Mask, Request, Search
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft

# Up to this many candidates are each tried. If there are more, one veto refuses several.
FEW_VETOES = 12
# After this many vetoes for one instance, its other candidates are refused untried.
_MAX_VETOES = 50

# This takes out of a request whatever may not be stored.
Redact = Callable[[Spec, HostCache], Spec]


class FailoverCheck(Check, AmendsClaims, OpensReserve, VetoesPicks):
    """It prefers the nodes outside the reserve. Whether a pick may stay is tried out afterwards."""

    name = FAILOVER_STEP
    once_per_request = False
    looks_across_nodes = True
    # A hold's slots come first, and so does leaving a spare host alone.
    preference_order = 2

    def __init__(self, scope: str, is_enforced: bool, judge: Judge, redact: Redact) -> None:
        self.scope = scope
        self.is_enforced = is_enforced
        self.judge = judge
        self._redact = redact

    @classmethod
    def of(cls, engine: Engine) -> "FailoverCheck | None":
        """Returns the engine's check, which it has if `[failover] scope` is set."""
        return next((x for x in engine.driver.last_checks if isinstance(x, cls)), None)

    def reserve_in(self, cache: HostCache) -> Reserve:
        """Returns the cache's reserve, which may not be up to date."""
        reserve: Reserve | None = cache.failover_reserve
        if reserve is None or reserve.judge is not self.judge:
            reserve = cache.failover_reserve = Reserve(self.scope, self.judge, cache)
        return reserve

    def catch_up(self, draft: Draft, request: Request, seconds: float) -> bool:
        """Updates as much of the reserve as the request needs. Says if the time was enough."""
        if not self.applies(request):
            return True
        purpose, source = self._intent(start_search(draft, request))
        only = source if purpose is Purpose.EVACUATION else None
        return self.reserve_in(draft.cache).update(draft.now, seconds, only)

    # As a step of the chain

    def applies(self, request: Request) -> bool:
        return self.is_enforced and not request.is_rebuild

    def has_exact_capacity(self, request: Request) -> bool:
        return False

    def mask(self, search: Search) -> Mask:
        (purpose, source), request = self._intent(search), search.request
        if request.slot_move and source:
            reserve = self._updated(search, only=source)
            return (
                steering.open_to_slot(reserve, request, source)
                if reserve.is_out(source)
                else search.candidates
            )
        if purpose is not Purpose.GROWTH or not (reserve := self._updated(search)).short:
            return search.candidates
        # While the reserve is short, nothing grows on the nodes that the homeless could use.
        offered = request.hold_terms.offers if request.hold_terms else ()
        nodes = filter(None, (search.fleet.get(offer.node) for offer in offered))
        return ~reserve.wanted | search.fleet.mask_of(x for x in nodes if _has_offer(x, search))

    def preference(self, search: Search) -> Mask:
        purpose, source = self._intent(search)
        if purpose is not Purpose.EVACUATION:
            return ~self.reserve(search)
        reserve = self._updated(search, only=source)
        if source is None:
            return steering.outside_the_reserve(reserve, search.request)
        return steering.safe_for_evacuee(reserve, search, source)

    def reserve(self, search: Search) -> Mask:
        purpose = self._intent(search).purpose
        if purpose is Purpose.EVACUATION or must_take_slot(search.request):
            return search.fleet.mask_of(())
        key = self, "reserve", search.instance_uuid
        if key not in search.memo:
            search.memo[key] = ~steering.outside_the_reserve(self._updated(search), search.request)
        nodes: Mask = search.memo[key]
        return nodes

    def wrap_step(self, step: Filter, request: Request) -> Filter:
        return step

    def try_pick(
        self,
        host: HostState,
        search: Search,
        claim: Callable[[], None],
        even_if_short: bool = False,
    ) -> Mask | None:
        """With `even_if_short`, a migration may not add to a shortfall either."""
        purpose, uuid = self._intent(search).purpose, search.instance_uuid
        is_exempt = purpose in (Purpose.EVACUATION, Purpose.PROMISED) or _has_offer(host, search)
        reserve = self.reserve_in(search.cache) if is_exempt else self._updated(search)
        if is_exempt or (purpose is Purpose.MIGRATION and reserve.short and not even_if_short):
            claim()
            return None
        outside = search.candidates & ~self.reserve(search)
        is_strict = purpose is Purpose.GROWTH and not steering.has_plenty(
            reserve, search.request, outside
        )
        if not (domain := reserve.first_to_suffer(claim, search.now, is_strict)):
            return None
        key = self, "vetoes", uuid
        vetoes = search.memo[key] = search.memo.get(key, 0) + 1
        if vetoes >= _MAX_VETOES:
            return search.fleet.everywhere()
        # If a domain has no fallback for its own new instance, its other nodes are no better.
        is_alike = host in domain.nodes and not search.request.group
        vetoed = search.fleet.mask_of(domain.nodes if is_alike else [host])
        # A domain that cannot spare its room on one node can seldom spare that on another.
        if np.count_nonzero(search.candidates) > FEW_VETOES:
            others = ~search.fleet.mask_of(domain.fallbacks.loads)
            vetoed |= ~(steering.sparing_pools(reserve, search.request, domain, others) | outside)
        return vetoed

    def amend(self, claim: Claim, host: HostState, search: Search) -> Claim:
        """Until a report lists the instance, only its claim can tell other workers what it is."""
        return replace(claim, spec=search.prepared(self._spec_to_store))

    def _spec_to_store(self, search: Search) -> Spec | None:
        spec = self._redact(lasting_part(search.request), search.cache)
        # Each claim stores a copy. Without one, it is judged by its size alone.
        size = len(msgspec.json.encode(spec)) * len(search.request.instance_uuids)
        return spec if size <= MAX_SPEC_BYTES else None

    def requirement(self, request: Request) -> str:
        return f"room to be left for any one {self.scope} to fail"

    def why_not(self, host: HostState, search: Search) -> str:
        reserve = self._updated(search)
        if reserve.wanted[host.row] and (worst := reserve.worst):
            return (
                f"the reserve is short already: if {name_of(worst, self.scope)} failed, there "
                f"would be no room for {worst.fallbacks.shortfall[0]} of its instances"
            )
        return f"with it, some {self.scope}'s instances could not all be built again elsewhere"

    def _updated(self, search: Search, only: HostState | None = None) -> Reserve:
        reserve = self.reserve_in(search.cache)
        reserve.update(search.now, only=only)
        return reserve

    def _intent(self, search: Search) -> Intent:
        """This is kept, as an instance no longer looks new once its claim is in the draft."""
        key = self, search.instance_uuid
        if key not in search.memo:
            search.memo[key] = intent_of(search, self.reserve_in(search.cache))
        intent: Intent = search.memo[key]
        return intent


def current_reserve(engine: Engine, draft: Draft) -> Reserve | None:
    """Returns the reserve, brought up to date, or None if `[failover] scope` is not set."""
    if not (check := FailoverCheck.of(engine)):
        return None
    reserve = check.reserve_in(draft.cache)
    reserve.update(draft.now)
    return reserve


def fallbacks_of_slots(engine: Engine, draft: Draft, slots: Sequence[Slot]) -> dict[str, NodeKey]:
    """Returns, by id, the fallbacks of those slots whose own node is out of service."""
    if not ((check := FailoverCheck.of(engine)) and check.is_enforced):
        return {}
    reserve, fleet = check.reserve_in(draft.cache), draft.cache.fleet
    reserve.notice(draft.now)
    nodes = {fleet.get(slot.node_key) for slot in slots if slot.node_key}
    domains = {steering.failed_domain(reserve, x) for x in nodes if x and reserve.is_out(x)}
    found = (steering.fallbacks_in(reserve, domain) for domain in domains)
    return {uuid: node.key for each in found for uuid, node in each.items()}


def without_failover(engine: Engine) -> Engine:
    check = FailoverCheck.of(engine)
    return check.judge.engine if check else engine


def _has_offer(node: HostState, search: Search) -> bool:
    """Whether an instance that was put on the node would take a slot."""
    return bool(search.request.hold_terms and offers_left(search).get(node.row))
