"""Makes the real decision for a request, and then works out the reasons behind it."""

import contextlib
import dataclasses
from collections.abc import Iterator

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filter_chain import FilterChain
from scheduler_worker.engine.filters import near_names
from scheduler_worker.engine.filters.group_scope import GroupScopeCheck
from scheduler_worker.engine.filters.spelling import Suggestion
from scheduler_worker.engine.filters.where import nodes_named
from scheduler_worker.engine.guard import ask
from scheduler_worker.engine.standings import Standings
from scheduler_worker.model.decision import SHOWN, Decision, Ranked
from scheduler_worker.model.errors import NoValidHost, PluginFailed
from scheduler_worker.model.holds import HOLD_HINT, MEMBER_HINT
from scheduler_worker.model.refusal import Step
from scheduler_worker.model.spec import CHECK_TYPE_HINT
from scheduler_worker.model.value import Value
from scheduler_worker.planning.capacity import first_instances, most_that_fit
from scheduler_worker.planning.explain.doubts import why_maybe_fewer, why_maybe_more
from scheduler_worker.planning.explain.misses import Miss, Reason, Verdicts
from scheduler_worker.planning.explain.when_empty import why_never
from scheduler_worker.planning.failover.check import FEW_VETOES
from scheduler_worker.planning.holds.in_the_way import holds_in_the_way
from scheduler_worker.plugin import Filter, HostState, Mask, Request, Search
from scheduler_worker.state.draft import Draft

# No plug-in declares these hints. The scheduler itself reads them, or Nova's API does.
_OTHER_HINTS = frozenset({"target_cell", CHECK_TYPE_HINT, HOLD_HINT, MEMBER_HINT})
# These mean nothing unless the request has a server group too.
_GROUP_HINTS = frozenset({"group", "group_scope"})


class Relaxation(Value, frozen=True):
    """A step without which the whole request would be placed."""

    step: str
    requirement: str
    # Of the nodes that only this step refuses, this one comes closest to passing.
    nearest: Miss | None


class Explanation(Value, frozen=True):
    """The answer to `explain`.

    The ranks and misses are those of the request's first instance. If the request is refused, they
    are those of the first instance for which there is no room.
    """

    selected: list[str] = []
    refusal: str | None = None
    # These are the likely misspellings in a refused request. `refusal` has them in words.
    suggestions: list[Suggestion] = []
    # There is room for this many of the instances.
    fitting: int = 0
    steps: tuple[Step, ...] = ()
    ranking: list[Ranked] = []
    nearest_misses: list[Miss] = []
    relaxations: list[Relaxation] = []
    # This has the rank of, or the reasons against, each node of the host that was asked about.
    named: list[Ranked | Miss] = []
    unread_hints: list[str] = []
    # A refused request would fit if it could use the room that these holds keep.
    holds: list[str] = []
    # If no host could take one of the instances even when empty, this says so, and why.
    never_fits: str | None = None
    # This is given only if facts are lacking that could change the outcome, and says which.
    doubts: list[str] | UnsetType = UNSET


def explain(engine: Engine, draft: Draft, request: Request, host: str | None = None) -> Explanation:
    """Explains the request, in the time of a few decisions. The draft is left as it was."""
    named = nodes_named(draft.cache.fleet, host) if host else ()
    try:
        with engine.as_offered(draft, request) as offered:
            found = _explain(engine, draft, offered, named)
            why_wrong = why_maybe_fewer if found.refusal is None else why_maybe_more
            if found.steps and (doubts := list(why_wrong(engine, engine.search(draft, offered)))):
                found = replace(found, doubts=doubts)
            if found.refusal is None:
                return found
            holds = list(holds_in_the_way(engine, draft, offered))
            never = why_never(engine, draft, offered) if found.steps and not found.fitting else ""
            return replace(found, holds=holds, never_fits=never or None)
    except NoValidHost as error:
        return Explanation(refusal=error.reason)


def _explain(
    engine: Engine, draft: Draft, request: Request, named: tuple[HostState, ...]
) -> Explanation:
    decision, start = engine.decide(draft, request), engine.search(draft, request)
    refusal = near_names.for_operator(decision, start)
    is_refused = refusal is not None
    suggestions = near_names.suggestions(decision, start)
    if is_refused and not decision.steps:
        # No step refused a node, and running the steps might only raise the same error again.
        return Explanation(refusal=refusal, suggestions=suggestions)
    wanted = len(request.instance_uuids)
    fitting = most_that_fit(engine, draft, request) if is_refused else wanted

    chain = engine.chain(start)
    # The check of a group's scope refuses no node. A request may fit without it only because its
    # instances then join no group, which is nothing that an operator could arrange.
    suspects = [x for x in chain.steps if is_refused and not isinstance(x, GroupScopeCheck)]
    blocking = [step for step in suspects if _fits(engine, draft, request, chain.without(step))]
    with _search_after(fitting if is_refused else 0, engine, draft, request) as search:
        vetoed = _vetoed(engine, draft, search, decision, named) if chain.vetoer else None
        verdicts = Verdicts(chain, search, vetoed=vetoed)
        passing = search.candidates
        preferring = ", ".join(step.name for step in chain.shortlist(search))
        standings = Standings(search, engine.driver.shares)

        def verdict_on(node: HostState) -> Ranked | Miss:
            if search.candidates[node.row]:
                return standings.of(node)
            if passing[node.row]:
                return Miss(*node.key, [Reason(preferring, "is kept back while others have room")])
            return verdicts.miss(node)

        return Explanation(
            selected=[choice.host for choice, *_ in decision.selections],
            refusal=refusal,
            suggestions=suggestions,
            fitting=fitting,
            steps=decision.steps,
            ranking=[] if is_refused else standings.top(SHOWN),
            nearest_misses=verdicts.nearest(SHOWN) if is_refused else [],
            relaxations=[_relaxation(step, verdicts, request) for step in blocking],
            named=[verdict_on(node) for node in named],
            unread_hints=unread_hints(engine, request),
        )


def _vetoed(
    engine: Engine, draft: Draft, search: Search, decision: Decision, named: tuple[HostState, ...]
) -> Mask:
    """Returns the nodes that the last step would veto, of those that the explanation shows."""
    trial = dataclasses.replace(search, memo={})
    chain, fleet = engine.chain(trial), search.fleet
    chain.narrow(trial)
    if decision.refusal is not None:
        return trial.candidates
    passing = trial.candidates
    chain.shortlist(trial)
    shown = {*engine.rank(trial).best(SHOWN + FEW_VETOES), *(x for x in named if passing[x.row])}

    def is_vetoed(node: HostState) -> bool:
        there = replace(search.request.destination, host=node.host, node=node.nodename)
        request = replace(first_instances(search.request, 1), destination=there)
        return engine.decide(draft, request).refusal is not None

    return fleet.mask_of(filter(is_vetoed, shown))


def last_to_go(engine: Engine, draft: Draft, request: Request) -> list[Miss]:
    """Returns a few nearest misses for a log line, in the time of one decision.

    Only the nodes that the last step removed are considered.
    """
    with engine.as_offered(draft, request) as offered, Booking(draft, offered) as booking:
        search = booking.search()
        verdicts = Verdicts(engine.chain(search), search, thorough=False)
        return [] if search.candidates.any() else verdicts.nearest(3)


def unread_hints(engine: Engine, request: Request) -> list[str]:
    """Returns the request's hints that neither the scheduler nor an enabled plug-in reads."""
    unread = request.hints.keys() - _OTHER_HINTS - (_GROUP_HINTS if request.group else set())
    if unread:
        own_filters = engine.driver.chain(request).steps if request.filter_names else ()
        unread.difference_update(*(plugin.hints for plugin in (*engine.plugins, *own_filters)))
    return sorted(unread)


def _fits(engine: Engine, draft: Draft, request: Request, chain: FilterChain) -> bool:
    # A plug-in may fail on a node that the dropped step kept from it.
    with contextlib.suppress(PluginFailed):
        return engine.decide(draft, request, chain).refusal is None
    return False


@contextlib.contextmanager
def _search_after(count: int, engine: Engine, draft: Draft, request: Request) -> Iterator[Search]:
    """Yields the search for the next instance, while the first `count` are in place."""
    with Booking(draft, request), Booking(draft, first_instances(request, count)) as earlier:
        if count:
            engine.driver.decide(earlier)
        rest = replace(request, instance_uuids=request.instance_uuids[count:] or ("",))
        yield engine.search(draft, rest)


def _relaxation(step: Filter, verdicts: Verdicts, request: Request) -> Relaxation:
    nearest = verdicts.nearest(1, verdicts.refused_only_by(step))
    return Relaxation(step.name, ask(step, step.requirement, request), next(iter(nearest), None))
