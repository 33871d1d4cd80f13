"""The cache, the engine and the ledger, as one scheduler that any thread may call."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from msgspec.structs import replace

from scheduler_worker.bus.wire.reply import within_message_limit
from scheduler_worker.engine.booking import new_attempt_id
from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.holds.offers import in_the_way
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.errors import NoValidHost, SchedulerUnavailable, outcome_of
from scheduler_worker.model.holds import HOLD_HINT
from scheduler_worker.model.records import Claim
from scheduler_worker.model.request import Request
from scheduler_worker.model.throttle import Throttle
from scheduler_worker.planning.holds.reconciler import SlotReconciler
from scheduler_worker.service.committer import Transactions
from scheduler_worker.service.nova.bridges import Bridges
from scheduler_worker.service.owner import Clocks, Owner
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.claims import attempts
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.fleet.settings import CacheSettings
from scheduler_worker.storage.ledger import Ledger


class Refused(NoValidHost):
    """NoValidHost with the engine's record, which stays in the worker."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision.refusal or "")
        self.decision = decision


class Contended(SchedulerUnavailable):
    """The request would fit but for attempts that may yet fail."""


class Allocator(Protocol):
    """Keeps Placement in step with the claims."""

    def give_back(self, unused: list[Claim]) -> None: ...

    def keep_up(self, expired: list[Claim]) -> None:
        """Called about once a second. It must not wait for Placement."""


class Scheduler:
    def __init__(
        self,
        engine: Engine,
        settings: CacheSettings,
        ledger: Ledger,
        timeout: float = 10,
        clocks: Clocks | None = None,
    ) -> None:
        clocks = clocks or Clocks()
        self.engine = engine
        self.ledger = ledger
        self.clock = clocks.wall
        self.owner = Owner(HostCache(settings), clocks)
        self.transactions = Transactions(self.owner, ledger, timeout)
        self.bridges = Bridges(self.owner)
        self.allocator: Allocator | None = None
        # How many open claims have run out in this worker.
        self.expired_claims = 0
        self._throttle = Throttle()

    def configure(self, engine: Engine, settings: CacheSettings) -> None:
        def take_up(cache: HostCache, now: float) -> None:
            self.engine = engine
            cache.configure(settings)

        self.owner.run(take_up)

    def select(self, request: Request, attempt_id: str | None = None) -> Decision:
        """Decide and claim, as one step across all workers. Raises NoValidHost."""
        return self._queue(request, attempt_id or new_attempt_id())()

    def select_many(self, requests: list[Request]) -> list[Decision | Exception]:
        """In order, and in as few transactions as other workers can bear."""
        queued = [self._queue(request, new_attempt_id()) for request in requests]
        return list(map(outcome_of, queued))

    def _queue(self, request: Request, attempt_id: str) -> Callable[[], Decision]:
        def decide(draft: Draft) -> Decision:
            open_claims = draft.cache.claims.open_count
            decision = self.engine.place(draft, request, attempt_id)
            if decision.refusal is not None and (name := request.hint(HOLD_HINT)):
                decision = self._select_once_mended(draft, request, attempt_id, name) or decision
            decision = replace(decision, decided_at=draft.now, open_claims=open_claims)
            if decision.refusal is not None:
                request_seen = request
                with contextlib.suppress(NoValidHost):
                    request_seen = self.engine.prefilter(request, draft.cache)
                decision = replace(
                    decision, holds=in_the_way(self.engine.driver, draft, request_seen)
                )
                if self.allocator and self._is_contended(draft, request, attempt_id):
                    raise Contended("Other requests that are under way hold the room.")
                raise Refused(decision)
            return within_message_limit(decision, request.share_of_reply)

        undo = functools.partial(_withdraw, attempt_id, request.instance_uuids)
        return self.transactions.queue(decide, undo)

    def _select_once_mended(
        self, draft: Draft, request: Request, attempt_id: str, name: str
    ) -> Decision | None:
        """The hold's slots may need to move, and its owner should not wait for the next round."""
        holds = draft.cache.holds
        if not (hold := holds.named(name)) or hold.project_id not in (None, request.project_id):
            return None
        self.mend_holds(draft)
        decision = self.engine.place(draft, request, attempt_id)
        if decision.refusal is not None and hold.id in holds.in_doubt:
            raise SchedulerUnavailable("The hold has a slot on a host whose report is awaited.")
        return decision

    def mend_holds(self, draft: Draft) -> None:
        if draft.cache.holds:
            SlotReconciler(self.engine, draft).mend()
            draft.keep()

    def _is_contended(self, draft: Draft, request: Request, attempt_id: str) -> bool:
        rivals = [
            claim
            for claim in draft.cache.claims.open()
            if attempts.is_undecided(claim) and attempt_id not in claim.attempts
        ]
        draft.remove(rivals)
        for claim in rivals:
            draft.add(draft.cache.holds.freed(claim, draft.now))
        return bool(rivals) and self.engine.place(draft, request, attempt_id).refusal is None

    def withdraw(self, attempt_id: str, instance_uuids: Iterable[str]) -> None:
        """An attempt has failed after it was decided."""
        self.transactions.correct(functools.partial(_withdraw, attempt_id, tuple(instance_uuids)))
        self._store()

    def note_allocations(self, attempt_id: str, got: Mapping[str, attempts.Allocated]) -> None:
        """An attempt has been allocated in Placement. The next transaction stores that."""

        def note(cache: HostCache) -> None:
            for claim in cache.claims.unconfirmed(got):
                if (noted := attempts.noted(claim, attempt_id, got[claim.instance_uuid])) != claim:
                    cache.claims.amend(noted)

        self.transactions.correct(note)
        if any(each.loan for each in got.values()):  # its release may go to another worker
            self._store()

    def _store(self) -> None:
        with contextlib.suppress(SchedulerUnavailable):  # then a later transaction does
            self.transactions.run(lambda draft: None)

    def release(self, instance_uuids: Iterable[str]) -> list[Claim]:
        """End the instances' unconfirmed claims, and return them."""
        uuids = set(instance_uuids)
        released: dict[str, Claim] = {}  # across retries, as an ended claim stays ended

        def end(draft: Draft) -> None:
            claims = draft.cache.claims.unconfirmed(uuids)
            draft.remove(claims)
            released.update((claim.id, claim) for claim in claims)

        try:
            self.transactions.run(end)
        finally:
            if self.allocator:
                self.allocator.give_back(list(released.values()))
        return list(released.values())

    def renew(self, instance_uuids: Iterable[str]) -> list[str]:
        """Extend the instances' open claims. Returns those that have a claim, or are reported."""
        uuids = list(dict.fromkeys(instance_uuids))

        def extend(draft: Draft) -> list[str]:
            claims, fleet = draft.cache.claims, draft.cache.fleet
            claims.renew(uuids, draft.now)
            return [uuid for uuid in uuids if claims.of_instance(uuid) or fleet.locate(uuid)]

        return self.transactions.run(extend)

    def sync(self) -> None:
        """Hear the other workers, tell the ledger what casts changed, and let old things go."""

        def tidy(draft: Draft) -> None:
            draft.cache.forget_silent_nodes(draft.now)
            draft.keep()
            self.mend_holds(draft)

        self.transactions.catch_up()
        self.transactions.run(tidy)
        expired = self.owner.run(lambda cache, now: cache.claims.take_expired())
        self.expired_claims += len(expired)
        for claim in expired:
            self._throttle.warn(
                claim.id,
                "The claim of instance %s on host %r has expired, and its room is free again: "
                "no report showed the instance there within [ledger] claim_ttl",
                claim.instance_uuid,
                claim.host,
            )
        if self.allocator:
            self.allocator.keep_up(expired)

    def status(self) -> dict[str, int]:
        return self.owner.summary.status(self.clock())


def _withdraw(attempt_id: str, instance_uuids: Iterable[str], cache: HostCache) -> None:
    cache.claims.withdraw(attempt_id, instance_uuids)
