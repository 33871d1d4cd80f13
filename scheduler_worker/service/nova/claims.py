"""Claiming in Placement what the scheduler has chosen. Nobody else waits while Placement works."""

import functools
from collections.abc import Iterable, Set
from concurrent.futures import Future

from msgspec.structs import replace
from oslo_config import cfg

from scheduler_worker.model.decision import Decision
from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.model.records import Claim
from scheduler_worker.model.request import Request
from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.placement.api import Placement
from scheduler_worker.openstack.placement.neutron import NetworkPrefilter
from scheduler_worker.openstack.placement.retry import retrying
from scheduler_worker.service.nova.attempt import Attempt, ChoseDisabledNode
from scheduler_worker.service.nova.audit import Audit
from scheduler_worker.service.nova.batcher import Batcher
from scheduler_worker.service.nova.cleanup import Cleanup
from scheduler_worker.service.nova.shared_writes import SharedWrites
from scheduler_worker.service.scheduler import Contended, Scheduler
from scheduler_worker.state.cache import HostCache

# How long a call waits for the outcome of other attempts that hold the room that it needs.
CONTENTION_SECONDS = 5.0
# A write takes about this long for each instance, so calls lose little by waiting to list.
_LISTING_LINGER_SECONDS = 0.01


class PlacementClaims:
    """Selects as the scheduler does, and returns only what Placement has accepted too."""

    def __init__(
        self,
        conf: cfg.ConfigOpts,
        placement: Placement,
        scheduler: Scheduler,
        networks: NetworkPrefilter | None = None,
    ) -> None:
        self.cleanup = Cleanup(placement, scheduler)
        self.audit = Audit(placement, scheduler)
        self._placement = placement
        self._scheduler = scheduler
        self._networks = networks
        self._max_results: int = conf.scheduler.max_placement_results
        self._shared_writes = SharedWrites(placement)
        self._disabled_listings = Batcher(
            self._list_disabled, lanes=1, linger=_LISTING_LINGER_SECONDS
        )

    def select(self, request: Request) -> Decision:
        """Raises NoValidHost."""
        request = self._scheduler.owner.run(self._prefilter, request)
        if self._networks:
            request = self._networks.apply(request)
        # A contended call holds no claim while it waits, or two calls might wait for each other.
        return retrying(functools.partial(self._try_once, request), Contended, CONTENTION_SECONDS)

    def release(
        self, instance_uuids: Iterable[str], only_attempts: Set[str] | None = None
    ) -> list[Claim]:
        """As `Scheduler.release`, and delete the allocations that were made for our own client."""
        give_back = functools.partial(self.cleanup.give_back, now=True)
        return self._scheduler.release(instance_uuids, only_attempts, give_back)

    def keep_up(self, expired: list[Claim]) -> None:
        """Call this with what each `Scheduler.sync` returns. It does not wait for Placement."""
        self.cleanup.give_back(expired, now=False)
        self.cleanup.start()
        self.audit.start()

    def _prefilter(self, cache: HostCache, now: float, request: Request) -> Request:
        request = self._scheduler.engine.prefilter(request, cache)
        # Placement will judge the room in a shared pool, and its figure is newer than ours. But it
        # does not know what holds keep there.
        if request.pooled_classes and not cache.holds:
            return replace(request, pooled_classes=())
        return request

    def _try_once(self, request: Request) -> Decision:
        if request.is_rebuild:  # The instance keeps the allocation that it has.
            return self._scheduler.select(request, detect_contention=True)
        # Nova may have disabled a host just now. That is rare, so the claim does not wait to know.
        disabled = self._disabled_listings.submit(request.request_id)
        try:
            return self._attempt(request, disabled, frozenset())
        except NoValidHost:
            disabled.result()  # If Placement is down, the caller hears that, and not a refusal.
            raise
        except ChoseDisabledNode as error:
            return self._attempt(request, disabled, error.nodes)

    def _attempt(
        self, request: Request, disabled: Future[set[str]], avoided: frozenset[NodeKey]
    ) -> Decision:
        parts = self._placement, self._shared_writes, self._scheduler, self.cleanup
        return Attempt(*parts, request, self._max_results, disabled, avoided).run()

    def _list_disabled(self, request_ids: list[str | None]) -> set[str]:
        return self._placement.disabled(request_ids[0])
