"""The standing plan: a fallback for every instance, kept in step with the cache.

Nothing of it is stored. It follows the fleet's log of changes, so it needs no word of a report, of
another worker's claim, or of a draft that is undone.
"""

import contextlib
import functools
import heapq
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import os_traits

from scheduler_worker.engine.prefilters.marks import nodes_with
from scheduler_worker.planning.failover.domains import DomainBook
from scheduler_worker.planning.failover.fallbacks import Domain, Fallbacks, pack, patch
from scheduler_worker.planning.failover.kinds import Judge, Kind
from scheduler_worker.planning.failover.needs import Census
from scheduler_worker.planning.failover.rearranging import rearrange
from scheduler_worker.planning.failover.reserved import Reserved
from scheduler_worker.planning.failover.room import Limits, Room
from scheduler_worker.plugin import HostState, Mask
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.fleet import Change
from scheduler_worker.state.fleet.pools import PoolId, pool_ids

# When a node's facts change, so many samples are judged again at once. `tidy` does the others.
_REVIEWS_AT_ONCE = 100
# If there are more samples than this, that is done at most once a second.
_FEW_SAMPLES = 30
# All of them are judged again this often, even if no facts change.
_REVIEW_SECONDS = 30
# A decision packs every domain afresh that needs it, if there are no more than so many. Otherwise
# it packs only the few fullest, which are the first to lack room.
_PACKS_IN_A_SMALL_FLEET, _PACKS_IN_A_LARGE_FLEET = 64, 8
# Those that have only drifted get this much work in all, counted in needs and loads.
_PACKING_EFFORT = 3_000
# `rearrange` is slow. Once so many domains are short, it runs only for one that has failed.
_MANY_SHORT = 8


class Reserve:
    """It belongs to one cache. Call `update` before reading anything of it."""

    def __init__(self, scope: str, judge: Judge, cache: HostCache) -> None:
        self.scope = scope
        self.judge = judge
        self.cache = cache
        self.census = Census(judge, cache)
        self.domains = DomainBook(scope, cache, self.census)
        self.reserved = Reserved(cache.fleet)
        # These domains have homeless instances.
        self.short: dict[Domain, None] = {}
        self.unrebuildable = 0
        # This is the time that `notice` was last given.
        self.now = 0.0
        self.room = Room(Draft(cache, 0), Limits(()), np.zeros(0, np.bool_), np.zeros(0, np.intp))
        # This counts the times that room has come free, after which `pack` may give another result.
        self.growths = 0
        self._fleet = cache.fleet
        self._limits = Limits(judge.engine.filters)
        self._withheld: list[Callable[[], Mask]] = []
        self._wanted: Mask | None = None
        # These say how far the fleet's changes have been read, and what its rows were then.
        self._tick = self._facts_tick = self._row_order = -1
        self._nodes: list[HostState] = []
        self._noticed: tuple[object, ...] = ()
        # These nodes are still to be counted. The value says whether afresh.
        self._uncounted: dict[HostState, bool] = {}
        self._short_retried_at = -1
        self._reviewed_at = -math.inf
        self._reviews_due = 0
        self._is_review_owed = False
        self._untidy: list[Domain] = []

    # Questions

    def is_out(self, node: HostState) -> bool:
        """Whether the node is down, stale or disabled. `notice` is enough to know."""
        return not self.room.usable[node.row]

    @property
    def shortfall(self) -> tuple[int, int]:
        """The homeless instances of all the domains together, and their RAM in MB."""
        each = [domain.fallbacks.shortfall for domain in self.short]
        return sum(count for count, _ in each), sum(ram for _, ram in each)

    @property
    def worst(self) -> Domain | None:
        """The domain that lacks most, if any is short."""
        return max(self.short, key=lambda x: (x.fallbacks.shortfall, x.name), default=None)

    @property
    def wanted(self) -> Mask:
        """The nodes whose room the homeless instances could use, if there were more of it."""
        if self._wanted is None:
            masks = {id(x): x for domain in self.short for x in domain.fallbacks.wanted.values()}
            self._wanted = functools.reduce(np.logical_or, masks.values(), self._fleet.mask_of(()))
        return self._wanted

    def kept_in_pools(self, amounts: Mapping[str, int]) -> dict[PoolId, int]:
        """Returns what each pool must keep free once an instance with these amounts is in it."""
        kept = self.reserved.in_pools
        return {x: max(kept.get(x, 0), amounts.get(x.resource, 0)) for x in self.room.pools}

    @contextlib.contextmanager
    def withholding(self, nodes: Callable[[], Mask]) -> Iterator[None]:
        """For a plan: within the block, the nodes that the function returns count as disabled."""
        self._withheld.append(nodes)
        try:
            yield
        finally:
            self._withheld.pop()

    # Following the cache

    def update(self, now: float, seconds: float = math.inf, only: HostState | None = None) -> bool:
        """Makes every fallback right again, or `only` those of one node's domains.

        Returns False if that was not done in so many seconds. The next call goes on with it.
        """
        deadline = time.monotonic() + seconds
        self.notice(now)
        return all(time.monotonic() <= deadline for _ in self._steps(now, only))

    def _steps(self, now: float, only: HostState | None) -> Iterator[None]:
        """Does the work of `update`, and yields wherever it may be broken off."""
        while self._reviews_due and self.census.kinds.is_reviewing:
            self._reviews_due -= 1
            self._review_one(now)
            yield
        while self._uncounted:
            self._count_one(now)
            yield
        doubted = self.domains.doubted
        for domain in [x for x in self.domains.of(only) if x in doubted] if only else list(doubted):
            self._repair(domain)
            yield
        for domain in self.domains.of(only) if only else ():
            if domain in self.short and not domain.is_searched and self._has_failed(domain):
                self._pack_afresh(domain, domain.fallbacks)
        if not only and self._short_retried_at != self.growths:
            yield from self._retry_some_short()
            self._short_retried_at = self.growths

    def notice(self, now: float) -> None:
        """Reads which nodes have changed, and takes a new look at the room. This is quick."""
        fleet, changes, before = self._fleet, self._fleet.changes, self.room
        tick = changes.latest[Change.USAGE]
        if (moment := (tick, now, *self._withheld)) == self._noticed:
            return
        self._noticed, self.now = moment, now
        has_new_rows = fleet.row_order != self._row_order
        usable = fleet.is_up(now) & ~nodes_with(fleet, os_traits.COMPUTE_STATUS_DISABLED)
        for withheld in self._withheld:
            usable &= ~withheld()
        is_as_usable = usable.tobytes() == before.usable.tobytes()
        if tick == self._tick and is_as_usable and not has_new_rows:
            return

        by_name = np.argsort(fleet.name_rank) if has_new_rows else before.by_name
        self.room = Room(Draft(self.cache, now), self._limits, usable, by_name)
        if has_new_rows:
            self._follow_rows()
        if (few := changes.few_rows_since(self._tick)) is None or has_new_rows:
            rows = changes.rows_since(self._tick, Change.USAGE, len(fleet)).tolist()
        else:
            rows = list(dict.fromkeys(few))
        if has_new_rows:
            rows = sorted({*rows, *(node.row for node in fleet.nodes if not usable[node.row])})
        elif not is_as_usable:
            rows = sorted({*rows, *np.flatnonzero(usable != before.usable).tolist()})
        self.growths += has_new_rows or self.room.has_grown_from(before, rows)
        for node in map(fleet.nodes.__getitem__, rows):
            self._uncounted.setdefault(node, False)
            self.domains.doubt_node(node, self.reserved.spoiled_on(node, self.room))
        if fleet.may_have_pools:
            self._notice_pools(rows)
        if changes.latest[Change.FACTS] != self._facts_tick:
            self._notice_facts()
        self._tick = tick

    def _notice_pools(self, rows: list[int]) -> None:
        """A change on any node of a pool may spoil the fallbacks on all its other nodes."""
        # A node's pools are not among its facts, and another pool may mean more room.
        self.growths += sum(self._notice_move(self._fleet.nodes[row]) for row in rows)
        for pool, domain in self.reserved.spoiled_pools(self.room):
            for node in domain.fallbacks.loads:
                if pool in pool_ids(node):
                    self.domains.doubt_node(node, [domain])

    def _notice_move(self, node: HostState) -> bool:
        if has_moved := self.domains.has_moved(node):
            self._uncounted[node] = True
            self.domains.doubt_node(node, self.reserved.senders(node))
        return has_moved

    def _notice_facts(self) -> None:
        """Some hosts' facts change with every report, so this must not cost much each time."""
        fleet, kinds = self._fleet, self.census.kinds
        for row in fleet.changes.rows_since(self._facts_tick, Change.FACTS, len(fleet)).tolist():
            self._notice_move(fleet.nodes[row])
        self._facts_tick = fleet.changes.latest[Change.FACTS]
        if len(kinds.by_description) <= _FEW_SAMPLES or abs(self.now - self._reviewed_at) >= 1:
            kinds.begin_review()
            self._reviews_due, self._reviewed_at = _REVIEWS_AT_ONCE, self.now
        else:
            self._is_review_owed = True

    def _follow_rows(self) -> None:
        """Nodes have come or gone, so the rows of every mask mean other nodes."""
        old_rows = {node: row for row, node in enumerate(self._nodes)}
        rows = np.array([old_rows.pop(node, -1) for node in self._fleet.nodes], np.intp)
        self._nodes, self._row_order = list(self._fleet.nodes), self._fleet.row_order
        self.census.kinds.follow_rows(rows)
        self.reserved.follow_rows()
        self._wanted = None
        for gone in old_rows:
            self._uncounted[gone] = True
            self.domains.doubt_node(gone, self.reserved.senders(gone))
        for domain in self.short:
            self.domains.doubt_needs(domain, ())

    def _count_one(self, now: float) -> None:
        node = next(reversed(self._uncounted))
        self.domains.count(node, now, self._uncounted[node])
        self._uncounted.popitem()

    def _review_one(self, now: float) -> None:
        if not (revision := self.census.kinds.review_one(now)):
            return
        self.growths += 1
        self.room.forget_kinds()
        for node in revision.lost:
            self.domains.doubt_node(node, self.reserved.senders(node))
        if revision.has_split:
            self._uncounted |= dict.fromkeys(self._fleet.nodes, True)
        for domain in self.domains.by_name.values():
            left_out = *domain.fallbacks.unrebuildable, *domain.fallbacks.homeless
            if needs := [need for need in left_out if need.kind is revision.kind]:
                self.domains.doubt_needs(domain, needs)

    def _repair(self, domain: Domain) -> None:
        if not domain.fallbacks.placed:
            self._pack_afresh(domain, None)
            return
        patched = patch(domain, self.room, self.census)
        if patched.is_worse_than(domain.fallbacks):
            self._pack_afresh(domain, patched)
        else:
            self._install(domain, patched, is_packed=False)

    def _retry_some_short(self) -> Iterator[None]:
        """If one domain still finds no room for a kind, the others with that kind can wait."""
        hopeless: set[Kind] = set()
        for domain in list(self.short):
            if not hopeless.issuperset(need.kind for need in domain.fallbacks.homeless):
                if domain.packed_at != self.growths:
                    self._pack_afresh(domain, domain.fallbacks)
                    yield
                hopeless.update(need.kind for need in domain.fallbacks.homeless)

    def _pack_afresh(self, domain: Domain, standing: Fallbacks | None) -> None:
        """`standing` is valid, and stays if nothing as good is found."""
        best = pack(domain, self.room, self.census)
        if standing and standing.rank < best.rank:
            best = standing
        domain.is_searched = len(self.short) < _MANY_SHORT or self._has_failed(domain)
        if domain.is_searched:
            best = rearrange(domain, self.room, self.census, best)
        self._install(domain, best, is_packed=True)

    def _has_failed(self, domain: Domain) -> bool:
        return any(map(self.is_out, domain.nodes))

    def _install(self, domain: Domain, fallbacks: Fallbacks, is_packed: bool) -> None:
        self.reserved.replace(domain, domain.fallbacks.loads, fallbacks.loads)
        if self._fleet.may_have_pools:
            self.reserved.replace_in_pools(domain, fallbacks.pool_loads().needs)
        self.unrebuildable += sum(fallbacks.unrebuildable.values())
        self.unrebuildable -= sum(domain.fallbacks.unrebuildable.values())
        if fallbacks.homeless or domain in self.short:
            self._wanted = None
            self.short.pop(domain, None)
            self.short |= {domain: None} if fallbacks.homeless else {}
        domain.fallbacks, domain.packed_at = fallbacks, self.growths if is_packed else -1
        self.domains.settle(domain)

    # Work that can wait

    def tidy(self, now: float, seconds: float) -> bool:
        """Packs afresh the domains whose fallbacks have drifted from what `pack` would give.

        Other workers then keep the same room as this one, and a shortfall is no older than it must
        be. It also judges the kinds again, since a filter may read more than a node's facts.
        Returns whether there is more to do.
        """
        began_at, kinds = time.monotonic(), self.census.kinds
        self.notice(now)
        is_review_due = not kinds.is_reviewing and abs(now - self._reviewed_at) > _REVIEW_SECONDS
        if is_review_due or self._is_review_owed:
            self._reviewed_at, self._is_review_owed = now, False
            kinds.begin_review()
        if not self._untidy:
            self._untidy = sorted(self._drifted(), key=lambda x: (x in self.short, x.ram))
        # What the reviews put in doubt is left to `update`, which then mends all of it at once.
        while kinds.is_reviewing and time.monotonic() < began_at + seconds / 2:
            self._review_one(now)
        while self._untidy and self._is_settled and time.monotonic() < began_at + seconds:
            self._pack_if_drifted(self._untidy.pop())
        return kinds.is_reviewing or (bool(self._untidy) and self._is_settled)

    @property
    def _is_settled(self) -> bool:
        return not (self._uncounted or self.domains.doubted)

    def retry_short(self, now: float) -> None:
        """After this, `shortfall` is exact. `update` is content to know that there is one."""
        self.update(now)
        for domain in list(self.short):
            self._pack_if_drifted(domain)

    def packed(self, domain: Domain, now: float) -> Fallbacks:
        """Returns what `pack` would give the domain now. No other domain is brought up to date."""
        self._count_changes(now)
        return pack(domain, self.room, self.census)

    def _count_changes(self, now: float) -> None:
        self.notice(now)
        while self._uncounted:
            self._count_one(now)

    def _drifted(self) -> Iterator[Domain]:
        return (x for x in self.domains.by_name.values() if x.packed_at != self.growths and x.needs)

    def _pack_if_drifted(self, domain: Domain) -> None:
        if domain.packed_at != self.growths:
            self._pack_afresh(domain, domain.fallbacks)

    # Admission

    def first_to_suffer(
        self, claim: Callable[[], None], now: float, is_strict: bool
    ) -> Domain | None:
        """Has `claim` called, and returns a domain that is the worse for it, if there is one.

        If there is, the caller must undo the claim. With `is_strict`, it is not enough that there
        are fallbacks: `pack` must find them, since that is all that another worker will try.
        """
        self.update(now)
        most_packs = _PACKS_IN_A_SMALL_FLEET if is_strict else 0
        if len(self.domains.by_name) > _PACKS_IN_A_SMALL_FLEET:
            most_packs = min(most_packs, _PACKS_IN_A_LARGE_FLEET)
        effort = 0
        for domain in heapq.nlargest(
            most_packs, self._drifted() if most_packs else (), key=_ram_of
        ):
            effort += len(domain.needs) + len(domain.fallbacks.loads)
            if effort > _PACKING_EFFORT:
                break
            self._pack_if_drifted(domain)
        before = self.room, self._tick, self.growths
        claim()
        self._count_changes(now)

        found = {}
        packs = itertools.repeat(True, most_packs)
        for domain in sorted(self.domains.doubted, key=_ram_of, reverse=True):
            must_pack = next(packs, False)
            fallbacks = (pack if must_pack else patch)(domain, self.room, self.census)
            if not must_pack and fallbacks.is_worse_than(domain.fallbacks):
                must_pack, fallbacks = True, pack(domain, self.room, self.census)
            if fallbacks.is_worse_than(domain.fallbacks):
                # The fallbacks are still those of before the claim, and so will be right again.
                self.room, self._tick, self.growths = before
                for each in list(self.domains.doubted):
                    self.domains.settle(each)
                return domain
            found[domain] = fallbacks, must_pack
        for domain, (fallbacks, is_packed) in found.items():
            self._install(domain, fallbacks, is_packed)
        return None


def _ram_of(domain: Domain) -> tuple[int, str]:
    return domain.ram, domain.name
