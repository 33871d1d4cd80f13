"""What a request would get and why: the real decision, then the reasons behind it in words."""

import contextlib
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from scheduler_worker.engine.blame import blame
from scheduler_worker.engine.capacity import first, most_that_fit
from scheduler_worker.engine.driver import Driver
from scheduler_worker.engine.funnel import Funnel
from scheduler_worker.engine.misses import Miss, Reason, Verdicts
from scheduler_worker.engine.shortlist import Shortlist
from scheduler_worker.hosts.cache import HostCache
from scheduler_worker.hosts.trial import Trial
from scheduler_worker.model.decision import Step
from scheduler_worker.model.errors import InvalidRequest, PluginFailed
from scheduler_worker.model.value import Value
from scheduler_worker.plugin import Filter, HostState, Request, Search

SHOWN = 5

# Read by the scheduler itself, or by Nova's API before the request gets here.
_OTHER_HINTS = frozenset({"group", "group_scope", "target_cell", "_nova_check_type"})


class Ranked(Value, frozen=True):
    host: str
    nodename: str
    rank: int
    weight: float
    weights: dict[str, float]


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


def explain(
    driver: Driver, cache: HostCache, request: Request, now: float, host: str | None = None
) -> Explanation:
    """Leaves the cache as it was. Takes as long as a few decisions of the same request."""
    named = cache.fleet.named(host) if host else ()
    if host and not named:
        raise InvalidRequest(f"host: {host!r} has not reported to the scheduler")
    with Trial(cache, request, now) as trial:
        decision = driver.decide(trial)
    is_refused = decision.refusal is not None
    if is_refused and not decision.steps:  # no host is to blame, and the steps would only raise
        return Explanation(refusal=decision.refusal)
    wanted = len(request.instance_uuids)
    fitting = most_that_fit(driver, cache, request, now) if is_refused else wanted

    funnel = driver.funnel(request)
    suspects = funnel.steps if is_refused else []
    blocking = [step for step in suspects if _fits(funnel.without(step), driver, trial)]
    with _after(fitting if is_refused else 0, driver, trial) as search:
        verdicts = Verdicts(funnel, search)
        passing = search.candidates
        preferring = ", ".join(step.name for step in Shortlist(funnel).narrow(search))
        standings = _Standings(driver, search)

        def fate(node: HostState) -> Ranked | Miss:
            if search.candidates[node.row]:
                return standings.of(node)
            if passing[node.row]:
                return Miss(*node.key, [Reason(preferring, "is kept back while others have room")])
            return verdicts.miss(node)

        return Explanation(
            selected=[choice.host for choice, *_ in decision.selections],
            refusal=decision.refusal,
            fitting=fitting,
            steps=decision.steps,
            ranking=[] if is_refused else standings.top(SHOWN),
            nearest_misses=verdicts.nearest(SHOWN) if is_refused else [],
            relaxations=[_relaxation(step, verdicts, request) for step in blocking],
            named=[fate(node) for node in named],
            unread_hints=unread_hints(driver, request),
        )


def last_to_go(driver: Driver, cache: HostCache, request: Request, now: float) -> list[Miss]:
    """For a log line, at the price of one decision: the closest of the last nodes to be removed."""
    with Trial(cache, request, now) as trial:
        search = driver.search(trial)
        verdicts = Verdicts(driver.funnel(request), search, thorough=False)
        return [] if search.candidates.any() else verdicts.nearest(3)


def unread_hints(driver: Driver, request: Request) -> list[str]:
    unread = request.hints.keys() - _OTHER_HINTS
    if unread:
        plugins = [*driver.plugins, *(driver.funnel(request).steps if request.filter_names else ())]
        unread.difference_update(*(plugin.hints for plugin in plugins))
    return sorted(unread)


def _fits(funnel: Funnel, driver: Driver, like: Trial) -> bool:
    # A plug-in may fail on a node that the dropped step kept from it.
    with contextlib.suppress(PluginFailed), Trial(like.cache, like.request, like.now) as trial:
        return driver.decide(trial, funnel).refusal is None
    return False


@contextlib.contextmanager
def _after(count: int, driver: Driver, like: Trial) -> Iterator[Search]:
    """The search for the next instance, while the first `count` are in place."""
    cache, request, now = like.cache, like.request, like.now
    with Trial(cache, request, now), Trial(cache, first(request, count), now) as earlier:
        if count:
            driver.decide(earlier)
        rest = replace(request, instance_uuids=request.instance_uuids[count:] or ("",))
        yield driver.search(Trial(cache, rest, now))


def _relaxation(step: Filter, verdicts: Verdicts, request: Request) -> Relaxation:
    nearest = verdicts.nearest(1, verdicts.refused_only_by(step))
    with blame(step):
        return Relaxation(step.name, step.requirement(request), next(iter(nearest), None))


class _Standings:
    """The candidates in order, with each weigher's share of their weight."""

    def __init__(self, driver: Driver, search: Search) -> None:
        self._nodes = search.fleet.nodes
        self._rows = rows = np.flatnonzero(search.candidates)
        self._shares = driver.shares(search, rows) if rows.size else {}
        self._weights = sum(self._shares.values(), np.zeros(len(rows)))
        self._order = np.lexsort((search.fleet.name_rank[rows], -self._weights))

    def top(self, count: int) -> list[Ranked]:
        return [self._at(place) for place in range(min(count, len(self._order)))]

    def of(self, node: HostState) -> Ranked:
        return self._at(int(np.argmax(self._rows[self._order] == node.row)))

    def _at(self, place: int) -> Ranked:
        index = self._order[place]
        node = self._nodes[self._rows[index]]
        # Adding zero turns a negative zero into a plain one.
        weights = {name: float(column[index]) + 0 for name, column in self._shares.items()}
        return Ranked(node.host, node.nodename, place + 1, float(self._weights[index]), weights)
