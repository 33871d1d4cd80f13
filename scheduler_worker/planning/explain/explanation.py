"""What a request would get and why: the real decision, then the reasons behind it in words."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from scheduler_worker.engine.booking import Booking
from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filter_chain import FilterChain
from scheduler_worker.engine.filters import near_names
from scheduler_worker.engine.guard import ask
from scheduler_worker.engine.standings import Standings
from scheduler_worker.model.decision import SHOWN, Ranked
from scheduler_worker.model.errors import InvalidRequest, NoValidHost, PluginFailed
from scheduler_worker.model.holds import HOLD_HINT, MEMBER_HINT
from scheduler_worker.model.refusal import Step
from scheduler_worker.model.spec import CHECK_TYPE_HINT
from scheduler_worker.model.value import Value
from scheduler_worker.planning.capacity import first, most_that_fit
from scheduler_worker.planning.explain.misses import Miss, Reason, Verdicts
from scheduler_worker.planning.holds.in_the_way import holds_in_the_way
from scheduler_worker.plugin import Filter, HostState, Request, Search
from scheduler_worker.state.draft import Draft

# Read by the scheduler itself, or by Nova's API before the request gets here.
_OTHER_HINTS = frozenset(
    {"group", "group_scope", "target_cell", CHECK_TYPE_HINT, HOLD_HINT, MEMBER_HINT}
)


class Relaxation(Value, frozen=True):
    """A step without which the whole request would be placed."""

    step: str
    requirement: str
    # Of the nodes that only this step refuses, the closest.
    nearest: Miss | None


class Explanation(Value, frozen=True):
    """Ranks and misses are those of the first instance or, if refused, of the first left over."""

    selected: list[str] = []
    refusal: str | None = None
    # How many of the instances there is room for.
    fitting: int = 0
    steps: tuple[Step, ...] = ()
    ranking: list[Ranked] = []
    nearest_misses: list[Miss] = []
    relaxations: list[Relaxation] = []
    # The fate of each node of the host that the caller asked about.
    named: list[Ranked | Miss] = []
    unread_hints: list[str] = []
    # Those on whose room a request that is refused would be placed.
    holds: list[str] = []


def explain(engine: Engine, draft: Draft, request: Request, host: str | None = None) -> Explanation:
    """Leaves the draft as it was. Takes as long as a few decisions of the same request."""
    named = draft.cache.fleet.named(host) if host else ()
    if host and not named:
        raise InvalidRequest(f"host: {host!r} has not reported to the scheduler")
    try:
        with engine.as_offered(draft, request) as offered:
            found = _explain(engine, draft, offered, named)
            if found.refusal is None:
                return found
            return replace(found, holds=list(holds_in_the_way(engine, draft, offered)))
    except NoValidHost as error:
        return Explanation(refusal=error.reason)


def _explain(
    engine: Engine, draft: Draft, request: Request, named: tuple[HostState, ...]
) -> Explanation:
    decision, start = engine.decide(draft, request), engine.search(draft, request)
    refusal = near_names.for_operator(decision, start)
    is_refused = refusal is not None
    if is_refused and not decision.steps:  # no host is to blame, and the steps would only raise
        return Explanation(refusal=refusal)
    wanted = len(request.instance_uuids)
    fitting = most_that_fit(engine, draft, request) if is_refused else wanted

    chain = engine.chain(start)
    suspects = chain.steps if is_refused else []
    blocking = [step for step in suspects if _fits(engine, draft, request, chain.without(step))]
    with _after(fitting if is_refused else 0, engine, draft, request) as search:
        verdicts = Verdicts(chain, search)
        passing = search.candidates
        preferring = ", ".join(step.name for step in chain.shortlist(search))
        standings = Standings(search, engine.driver.shares)

        def fate(node: HostState) -> Ranked | Miss:
            if search.candidates[node.row]:
                return standings.of(node)
            if passing[node.row]:
                return Miss(*node.key, [Reason(preferring, "is kept back while others have room")])
            return verdicts.miss(node)

        return Explanation(
            selected=[choice.host for choice, *_ in decision.selections],
            refusal=refusal,
            fitting=fitting,
            steps=decision.steps,
            ranking=[] if is_refused else standings.top(SHOWN),
            nearest_misses=verdicts.nearest(SHOWN) if is_refused else [],
            relaxations=[_relaxation(step, verdicts, request) for step in blocking],
            named=[fate(node) for node in named],
            unread_hints=unread_hints(engine, request),
        )


def last_to_go(engine: Engine, draft: Draft, request: Request) -> list[Miss]:
    """For a log line, at the price of one decision: the closest of the last nodes to be removed."""
    with engine.as_offered(draft, request) as offered, Booking(draft, offered) as booking:
        search = booking.search()
        verdicts = Verdicts(engine.chain(search), search, thorough=False)
        return [] if search.candidates.any() else verdicts.nearest(3)


def unread_hints(engine: Engine, request: Request) -> list[str]:
    unread = request.hints.keys() - _OTHER_HINTS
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
def _after(count: int, engine: Engine, draft: Draft, request: Request) -> Iterator[Search]:
    """The search for the next instance, while the first `count` are in place."""
    with Booking(draft, request), Booking(draft, first(request, count)) as earlier:
        if count:
            engine.driver.decide(earlier)
        rest = replace(request, instance_uuids=request.instance_uuids[count:] or ("",))
        yield engine.search(draft, rest)


def _relaxation(step: Filter, verdicts: Verdicts, request: Request) -> Relaxation:
    nearest = verdicts.nearest(1, verdicts.refused_only_by(step))
    return Relaxation(step.name, ask(step, step.requirement, request), next(iter(nearest), None))
