"""Nova's choice, one instance at a time, by our filters and weighers."""

from collections.abc import Iterator

from msgspec.structs import replace

from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.standings import Standings
from scheduler_worker.model.bridge import ChosenNodes
from scheduler_worker.model.decision import Ranked
from scheduler_worker.model.records import Claim
from scheduler_worker.model.value import Value
from scheduler_worker.planning.explain.misses import Verdicts
from scheduler_worker.plugin import HostState, Request
from scheduler_worker.state.draft import Draft

# Nova adds the same weights in another order.
_ROUNDING = 1e-9
BREACH = "Nova broke the hard"


class Difference(Value, frozen=True):
    """A host of None is a refusal."""

    instance: str
    ours: str | None
    theirs: str | None
    reason: str


def claim_on(node: HostState, instance_uuid: str, engine: Engine, booking: Booking) -> Claim:
    """Be the node fit for the instance or not."""
    search = booking.search()
    return engine.chain(search).amend(booking.claim_for(instance_uuid, node), node, search)


def differences(
    engine: Engine, draft: Draft, request: Request, theirs: ChosenNodes, subset_size: int
) -> Iterator[Difference]:
    """Those of Nova's picks that we could not have made, each after Nova's earlier ones."""
    uuids, fleet = request.instance_uuids, draft.cache.fleet
    with Booking(draft, request) as booking:
        under_way = draft.cache.claims.open_count
        for turn, (uuid, key) in enumerate(zip(uuids, theirs, strict=True)):
            rest = replace(request, instance_uuids=uuids[turn:])
            search = engine.search(draft, rest)
            verdicts = Verdicts(engine.chain(search), search)
            standings, node, reason = Standings(search, engine.driver.shares), fleet.get(key), None
            best = next(iter(standings.top(1)), None)
            if node is None:
                reason = f"{key[0]} has not reported to us."
            elif best is None or not search.candidates[node.row]:
                reason = _refusal(node, verdicts, request)
            elif standings.count_above(standings.of(node).weight + _ROUNDING) >= subset_size:
                reason = _loss(standings.of(node), best, under_way)
            if reason:
                yield Difference(uuid, best.host if best else None, key[0], reason)
            if node:
                booking.place([claim_on(node, uuid, engine, booking)])


def _refusal(node: HostState, verdicts: Verdicts, request: Request) -> str:
    reasons = verdicts.miss(node).reasons
    text = " ".join(f"{each.step} refuses {node.host}: {each.reason}." for each in reasons)
    group, steps = (
        request.group,
        (x for x, refused in verdicts.refused.items() if refused[node.row]),
    )
    if group and any(group.policy in step.policies for step in steps):
        how = f"as it knows no {group.scope}" if group.scope else "in a race with another request"
        text += f" {BREACH} {group.policy} rule of server group {group.id}, {how}."
    return text


def _loss(theirs: Ranked, best: Ranked, under_way: int) -> str:
    gaps = [(share - theirs.weights[name], name) for name, share in best.weights.items()]
    gaps.sort(key=lambda gap: -abs(gap[0]))
    losses, wins = (
        ", ".join(f"{name} by {abs(gap):.3g}" for gap, name in gaps if sign * gap > _ROUNDING)
        for sign in (1, -1)
    )
    text = f"{theirs.host} ranks {theirs.rank}. It loses to {best.host} on {losses}"
    text += f", and wins on {wins}." if wins else "."
    return text + f" Nova may not have weighed {under_way} under way." * bool(under_way)
