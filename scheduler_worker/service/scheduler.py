"""The cache, the engine and the ledger, as one scheduler that any thread may call.

It knows nothing of Placement or of the history. `select.py` puts those around it.
"""

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, Literal

from msgspec.structs import replace

from scheduler_worker.bus.wire.reply import within_message_limit
from scheduler_worker.engine.booking import new_attempt_id
from scheduler_worker.engine.engine import Engine
from scheduler_worker.model.clock import Clock
from scheduler_worker.model.decision import Decision
from scheduler_worker.model.errors import NoValidHost, SchedulerUnavailable, outcome_of, result_of
from scheduler_worker.model.records import Aggregate, Claim
from scheduler_worker.model.request import Request
from scheduler_worker.model.throttle import Throttle
from scheduler_worker.openstack.nova_plugins.process import PluginsStarting
from scheduler_worker.planning.holds.in_the_way import holds_in_the_way
from scheduler_worker.service.committer import Committer, Job
from scheduler_worker.service.configuration import Configuration
from scheduler_worker.service.nova.bridges import AskBridges, Bridges
from scheduler_worker.service.owner import Owner, Summary
from scheduler_worker.service.redaction import Redactor, host_keys
from scheduler_worker.service.reserve_upkeep import ReserveBehind, ReserveUpkeep
from scheduler_worker.service.updates import Updates
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.claims import attempts
from scheduler_worker.state.draft import Draft
from scheduler_worker.storage.ledger import Ledger

# What `forget_instances` did: an instance that a live host lists is "running", and is left alone.
Fate = Literal["forgotten", "running", "unknown"]


_WORTH_WAITING_FOR = PluginsStarting, ReserveBehind


class RefusedDecision(NoValidHost):
    """A NoValidHost that carries the engine's whole decision, which callers never see."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision.refusal.for_tenant() if decision.refusal else "")
        self.decision = decision


class Contended(SchedulerUnavailable):
    """The request would fit, but for the claims of attempts that Placement may yet refuse."""


class Scheduler:
    def __init__(
        self,
        configuration: Configuration,
        ledger: Ledger,
        ask_bridges: AskBridges,
        timeout: float = 10,
        clock: Clock | None = None,
    ) -> None:
        clock = clock or Clock()
        self.configuration = configuration
        self.ledger = ledger
        self.clock = clock.wall
        self.owner = Owner(HostCache(configuration.cache_settings), clock)
        self.committer = Committer(self.owner, ledger, timeout)
        self.updates = Updates(self.owner)
        self.reserve = ReserveUpkeep(self.owner, lambda: self.engine)
        self.bridges = Bridges(self.owner, ask_bridges)
        # How many open claims have run out in this worker.
        self.expired_claims = 0
        self._throttle = Throttle()

    @property
    def engine(self) -> Engine:
        """Only work that the owner runs may call this engine's plug-ins."""
        return self.configuration.engine

    @property
    def summary(self) -> Summary:
        return self.owner.summary

    def status(self) -> dict[str, int]:
        return self.summary.status(self.clock())

    def load_status(self) -> dict[str, Any] | None:
        """How many hosts are hot, cool or unknown, and the bridges' `faults` in reading load.

        It is None if nothing measures load.
        """
        summary, faults = self.summary, self.bridges.load_faults
        if faults is None and not summary.loads.measured_at.any():
            return None
        return {"hosts": summary.hosts_by_load(self.clock()), "faults": faults or []}

    def stuck_plugin(self) -> str | None:
        """The name of a plug-in that has long kept every call waiting. Ask regularly."""
        return self.owner.stuck_in()

    def redactor(self) -> Redactor:
        """What may be stored of a request. The redactor may wait for the owner of the cache."""
        return Redactor(self.engine, functools.partial(self.owner.run, host_keys))

    def reconfigure(self, configuration: Configuration) -> None:
        """Swap the engines and the settings between two decisions, and keep the cache."""
        self.owner.run(self._reconfigure, configuration)

    def close(self) -> None:
        self.committer.close()

    # Deciding

    def select(
        self, request: Request, attempt_id: str | None = None, detect_contention: bool = False
    ) -> Decision:
        """Decide and claim, as one step across all workers. Raises NoValidHost.

        With `detect_contention`, raise Contended instead where the refusal may not last.
        """
        attempt = attempt_id or new_attempt_id(), request
        (outcome,) = self._place_each([attempt], detect_contention)
        return result_of(outcome)

    def select_many(self, requests: Sequence[Request]) -> list[Decision | Exception]:
        """The result or the error of `select` for each request. They share transactions."""
        return self._place_each([(new_attempt_id(), request) for request in requests])

    def _place_each(
        self, calls: Sequence[tuple[str, Request]], detect_contention: bool = False
    ) -> list[Decision | Exception]:
        """`calls` has the id of each attempt, and the request that it makes."""
        outcomes: dict[int, Decision | Exception] = {}
        undecided, began_at = list(range(len(calls))), time.monotonic()
        while undecided:
            jobs = [self._job(*calls[at], detect_contention) for at in undecided]
            outcomes.update(zip(undecided, self.committer.run_each(jobs), strict=True))
            undecided = [at for at in undecided if isinstance(outcomes[at], _WORTH_WAITING_FOR)]
            last = undecided[-1] if undecided else None
            if last is not None and (
                failure := self._wait(outcomes[last], calls[last][1], began_at)
            ):
                outcomes.update(dict.fromkeys(undecided, failure))
                break
        return [
            outcome_of(self._answer, request, outcomes[at]) for at, (_, request) in enumerate(calls)
        ]

    def _wait(
        self, delay: Decision | Exception, request: Request, began_at: float
    ) -> Exception | None:
        """Waits for Nova's plug-ins or the reserve, with the ledger unlocked. Returns a failure."""
        if isinstance(delay, PluginsStarting):
            return delay.wait(began_at)
        return self.reserve.wait_for(request, began_at)

    def _job(self, attempt_id: str, request: Request, detect_contention: bool) -> Job[Decision]:
        return Job(
            functools.partial(self._place, request, attempt_id, detect_contention),
            undo=functools.partial(_withdraw, attempt_id, request.instance_uuids),
        )

    def _place(
        self, request: Request, attempt_id: str, detect_contention: bool, draft: Draft
    ) -> Decision:
        """The owner runs this with the ledger locked. A refusal leaves no claim in the draft."""
        if not self.reserve.is_ready_for(draft, request):
            raise ReserveBehind
        open_claims = draft.cache.claims.open_count
        decision = self.engine.place(draft, request, attempt_id)
        if decision.refusal is None:
            # An answer that could not be sent must claim nothing. Its alternates can be cut later.
            first_choices = tuple(choices[:1] for choices in decision.selections)
            within_message_limit(Decision(first_choices), request.share_of_reply)
        elif detect_contention and self._is_contended(draft, request, attempt_id):
            raise Contended("Other requests that are under way hold the room.")
        return replace(decision, decided_at=draft.now, open_claims=open_claims)

    def _answer(self, request: Request, outcome: Decision | Exception) -> Decision:
        """Finish a decision once the ledger is unlocked: cut its alternates, or diagnose it."""
        decision = result_of(outcome)
        if decision.refusal is None:
            return within_message_limit(decision)
        if any(self.summary.slots):
            decision = replace(decision, holds=self.owner.run(self._holds_in_the_way, request))
        raise RefusedDecision(decision)

    def _is_contended(self, draft: Draft, request: Request, attempt_id: str) -> bool:
        """This must see the very claims that caused the refusal, so it runs under the lock."""
        rivals = [
            claim
            for claim in draft.cache.claims.open()
            if attempts.is_undecided(claim) and attempt_id not in claim.attempts
        ]
        with draft.trial():
            draft.cancel(rivals)
            return bool(rivals) and self.engine.place(draft, request, attempt_id).refusal is None

    def _holds_in_the_way(self, cache: HostCache, now: float, request: Request) -> tuple[str, ...]:
        return holds_in_the_way(self.engine, Draft(cache, now), request)

    # What becomes of claims

    def withdraw(self, attempt_id: str, instance_uuids: Iterable[str]) -> None:
        """End the claims of an attempt that failed after it had been decided."""
        self.committer.write_later(functools.partial(_withdraw, attempt_id, tuple(instance_uuids)))
        self.committer.store_pending_writes()

    def note_allocations(self, attempt_id: str, got: Mapping[str, attempts.Allocated]) -> None:
        """Record in an attempt's claims what Placement has allocated to each instance."""
        self.committer.write_later(functools.partial(_note_allocations, attempt_id, got))
        # A release may go to another worker at once, and that worker must know what to give back.
        if any(each.owned_allocation for each in got.values()):
            self.committer.store_pending_writes()

    def attempts_on(self, instance_uuids: Iterable[str]) -> list[str]:
        """Returns the ids of the calls that the instances' unconfirmed claims belong to."""
        self.committer.catch_up()
        return self.owner.run(_attempts_on, set(instance_uuids))

    def release(
        self,
        instance_uuids: Iterable[str],
        only_attempts: Set[str] | None = None,
        give_back: Callable[[list[Claim]], None] | None = None,
    ) -> list[Claim]:
        """End the instances' unconfirmed claims, and return them.

        With `only_attempts`, a claim that any other call has been given stays.
        `give_back` gets the claims even if the commit fails, as they have ended in the cache.
        """
        ended: dict[str, Claim] = {}
        try:
            self.committer.run(_release, set(instance_uuids), only_attempts, ended)
        finally:
            if give_back:
                give_back(list(ended.values()))
        return list(ended.values())

    def forget_instances(self, instance_uuids: Iterable[str]) -> dict[str, Fate]:
        """End the memberships of instances that no longer exist, and so free their slots.

        This is for those whose host will never say so: it is gone, or it lists no instances.
        """
        fates: dict[str, Fate] = {}
        self.committer.run(_forget_instances, list(dict.fromkeys(instance_uuids)), fates)
        return fates

    def renew(self, instance_uuids: Iterable[str]) -> list[str]:
        """Extend the instances' open claims. Returns those that have a claim, or are reported."""
        return self.committer.run(_renew, list(dict.fromkeys(instance_uuids)))

    def sync(self) -> list[Claim]:
        """Read the other workers' changes, store our own, and let old claims and nodes go.

        Returns the open claims that have expired since the last time.
        """
        self.committer.catch_up()
        self.committer.run(_forget_silent_nodes)
        expired = self.owner.run(_take_expired)
        self.expired_claims += len(expired)
        for claim in expired:
            self._throttle.warn(
                claim.id,
                "The claim of instance %s on host %r has expired, and its room is free again: "
                "no report showed the instance there within [ledger] claim_ttl",
                claim.instance_uuid,
                claim.host,
            )
        return expired

    # Other changes that return only once they are stored

    def store_aggregate(self, aggregate: Aggregate) -> None:
        self.committer.run(_store_aggregate, aggregate)

    def remove_aggregate(self, aggregate_id: str) -> None:
        self.committer.run(_remove_aggregate, aggregate_id)

    def record_ticket(self, ticket: str) -> None:
        """Write the ticket by which this worker proves to others that it shares their ledger."""
        self.committer.run(_record_ticket, ticket)

    def _reconfigure(self, cache: HostCache, now: float, configuration: Configuration) -> None:
        self.configuration = configuration
        cache.configure(configuration.cache_settings)


# The rest runs on the owner's thread.


def _withdraw(attempt_id: str, instance_uuids: Iterable[str], cache: HostCache) -> None:
    cache.claims.withdraw(attempt_id, instance_uuids)


def _note_allocations(
    attempt_id: str, got: Mapping[str, attempts.Allocated], cache: HostCache
) -> None:
    for claim in cache.claims.unconfirmed(got):
        if (noted := attempts.noted(claim, attempt_id, got[claim.instance_uuid])) != claim:
            cache.claims.amend(noted)


def _attempts_on(cache: HostCache, now: float, instance_uuids: set[str]) -> list[str]:
    claims = cache.claims.unconfirmed(instance_uuids)
    return sorted({id for claim in claims for id in attempts.ids_of(claim)})


def _release(
    draft: Draft, instance_uuids: set[str], only_attempts: Set[str] | None, ended: dict[str, Claim]
) -> None:
    """`ended` outlasts a retry of the transaction, which would not find the claims again."""
    claims = draft.cache.claims.unconfirmed(instance_uuids)
    if only_attempts is not None:
        claims = [each for each in claims if set(attempts.ids_of(each)) <= only_attempts]
    draft.remove(claims)
    ended.update((claim.id, claim) for claim in claims)


def _forget_instances(draft: Draft, instance_uuids: list[str], fates: dict[str, Fate]) -> None:
    """`fates` outlasts a retry of the transaction, which would not find the records again."""
    for uuid in instance_uuids:
        if draft.cache.is_reported_running(uuid, draft.now):
            fates[uuid] = "running"
        elif records := draft.cache.records_of(uuid):
            draft.remove(records)
            fates[uuid] = "forgotten"
        else:
            fates.setdefault(uuid, "unknown")


def _renew(draft: Draft, instance_uuids: list[str]) -> list[str]:
    claims, fleet = draft.cache.claims, draft.cache.fleet
    claims.renew(instance_uuids, draft.now)
    return [uuid for uuid in instance_uuids if claims.of_instance(uuid) or fleet.locate(uuid)]


def _forget_silent_nodes(draft: Draft) -> None:
    draft.cache.forget_silent_nodes(draft.now)


def _take_expired(cache: HostCache, now: float) -> list[Claim]:
    return cache.claims.take_expired()


def _store_aggregate(draft: Draft, aggregate: Aggregate) -> None:
    draft.cache.aggregates.update(aggregate, draft.now)


def _remove_aggregate(draft: Draft, aggregate_id: str) -> None:
    draft.cache.aggregates.delete(aggregate_id, draft.now)


def _record_ticket(draft: Draft, ticket: str) -> None:
    draft.cache.fleet_sizes.add_ticket(ticket)
