"""Nova's choice, one instance at a time, by our filters and weighers."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.standings import Standings
from scheduler_worker.model.bridge import ChosenNodes
from scheduler_worker.model.decision import Ranked
from scheduler_worker.model.records import Claim
from scheduler_worker.model.text import counted
from scheduler_worker.model.value import Value
from scheduler_worker.planning.explain.misses import Verdicts
from scheduler_worker.plugin import HostState, Request
from scheduler_worker.state.draft import Draft

# Nova adds the same weights in another order.
_ROUNDING = 1e-9


class Difference(Value, frozen=True):
    """One instance that Nova placed otherwise than we would have. A host of None is a refusal."""

    instance: str
    ours: str | None
    theirs: str | None
    reason: str


class Finding(NamedTuple):
    """A difference, which users are shown, and the facts that the judge needs about it."""

    difference: Difference
    # The names of the filters that refuse Nova's node, or of the weighers that rate it otherwise.
    plugins: frozenset[str] = frozenset()
    breaks_hard_rule: bool = False


def claim_on(node: HostState, instance_uuid: str, engine: Engine, booking: Booking) -> Claim:
    """The claim that the instance would make on the node, even if the node is not fit for it."""
    search = booking.search()
    return engine.chain(search).amend(booking.claim_for(instance_uuid, node), node, search)


def differences(
    engine: Engine, draft: Draft, request: Request, theirs: ChosenNodes, subset_size: int
) -> Iterator[Finding]:
    """Each of Nova's picks that we could not have made, given Nova's picks before it."""
    uuids, fleet = request.instance_uuids, draft.cache.fleet
    with Booking(draft, request) as booking:
        under_way = draft.cache.claims.open_count
        for turn, (uuid, key) in enumerate(zip(uuids, theirs, strict=True)):
            rest = replace(request, instance_uuids=uuids[turn:])
            search = engine.search(draft, rest)
            verdicts = Verdicts(engine.chain(search), search)
            standings, node = Standings(search, engine.driver.shares), fleet.get(key)
            best = next(iter(standings.top(1)), None)
            pick = Difference(uuid, best.host if best else None, key[0], reason="")
            if node is None:
                yield Finding(replace(pick, reason=f"{key[0]} has not reported to the shadow."))
            elif best is None or not search.candidates[node.row]:
                yield _refusal(pick, node, verdicts, request)
            elif standings.count_above(standings.of(node).weight + _ROUNDING) >= subset_size:
                yield _loss(pick, standings.of(node), best, under_way)
            if node:
                booking.place([claim_on(node, uuid, engine, booking)])


def _refusal(pick: Difference, node: HostState, verdicts: Verdicts, request: Request) -> Finding:
    reasons, group = verdicts.miss(node).reasons, request.group
    text = " ".join(f"{each.step} refuses {node.host}: {each.reason}." for each in reasons)
    refusing = [step for step, refused in verdicts.refused.items() if refused[node.row]]
    breaks_rule = group is not None and any(group.policy in step.policies for step in refusing)
    if group and breaks_rule:
        how = (
            f"as it ignores the scope {group.scope}"
            if group.scope
            else "in a race with another request"
        )
        text += f" Nova broke the hard {group.policy} rule of server group {group.id}, {how}."
    names = frozenset(step.name for step in refusing)
    return Finding(replace(pick, reason=text), names, breaks_rule)


def _loss(pick: Difference, theirs: Ranked, best: Ranked, under_way: int) -> Finding:
    gaps = [(share - theirs.weights[name], name) for name, share in best.weights.items()]
    gaps.sort(key=lambda gap: -abs(gap[0]))
    losses, wins = (
        ", ".join(f"{name} by {abs(gap):.3g}" for gap, name in gaps if sign * gap > _ROUNDING)
        for sign in (1, -1)
    )
    text = f"{theirs.host} ranks {theirs.rank}. It loses to {best.host} on {losses}"
    text += f", and wins on {wins}." if wins else "."
    if under_way:
        instances = counted(under_way, "instance")
        text += f" Nova may not have counted {instances} still being built or moved."
    names = frozenset(name for gap, name in gaps if abs(gap) > _ROUNDING)
    return Finding(replace(pick, reason=text), names)
