"""A request's picks, charged to the cache while it is decided and undone unless kept."""

import os
from types import TracebackType
from typing import Self

from scheduler_worker.hosts.cache import HostCache
from scheduler_worker.hosts.state import HostState
from scheduler_worker.model.records import Claim
from scheduler_worker.model.report import PCPU
from scheduler_worker.model.request import Request


class Trial:
    """A context manager. On entry it sets aside the open claims of the request's instances."""

    def __init__(self, cache: HostCache, request: Request, now: float) -> None:
        self.cache = cache
        self.request = request
        self.now = now
        self.claims: list[Claim] = []
        self._replaced = (
            [] if request.is_rebuild else cache.claims.unconfirmed(request.instance_uuids)
        )
        self._earlier = {claim.instance_uuid: claim for claim in self._replaced}
        self._is_kept = False

    def __enter__(self) -> Self:
        self.cache.claims.drop(self._replaced)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not self._is_kept:
            self._undo()

    def earlier_node(self, instance_uuid: str) -> HostState | None:
        """Where an earlier call placed the instance, if that claim was still open."""
        claim = self._earlier.get(instance_uuid)
        return self.cache.fleet.get(claim.node_key) if claim else None

    def draft(self, instance_uuid: str, node: HostState) -> Claim:
        """The claim that the instance would make on the node."""
        request, flavor, fleet = self.request, self.request.flavor, self.cache.fleet
        holders = fleet.holding(instance_uuid)
        origins = {name.lower() for name in request.ignore_hosts}
        origins.update(holder.host.lower() for holder in holders)
        origins.update(claim.host.lower() for claim in self.cache.claims.of_instance(instance_uuid))
        group = request.group
        return Claim(
            id=os.urandom(16).hex(),
            instance_uuid=instance_uuid,
            host=node.host,
            node=node.nodename,
            created_at=self.now,
            expires_at=self.now + fleet.settings.claim_ttl,
            resources=resources_on(node, request),
            vcpus=flavor.vcpus,
            memory_mb=flavor.memory_mb,
            disk_gb=flavor.local_gb(request.is_bfv),
            hardware=request.hardware,
            project_id=request.project_id,
            flavor_id=flavor.id,
            groups={group.id: group.scope or ""} if group else {},
            host_type=node.host_type,
            origins=frozenset(origins),
            in_place=node in holders,
        )

    def place(self, *claims: Claim) -> None:
        self.cache.claims.hold(*claims)
        self.claims += claims

    def start_over(self) -> None:
        self.cache.claims.drop(self.claims)
        self.claims = []

    def keep(self) -> None:
        """Make the picks real claims, in place of the ones that were set aside."""
        self._is_kept = True
        self.cache.claims.save([*self._replaced, *self.claims])
        # The node may show the flavor already, as when a finished build is selected again.
        self._confirm([claim for claim in self.claims if claim.in_place])

    def revert(self) -> None:
        """Take back `keep` after a failed commit, which may yet have reached the ledger."""
        if self._is_kept:
            self._is_kept = False
            affected = [*self._replaced, *self.claims]
            self._undo()
            self.cache.claims.save(affected)

    def _undo(self) -> None:
        self.start_over()
        self.cache.claims.hold(*self._replaced)
        self._confirm(self._replaced)

    def _confirm(self, claims: list[Claim]) -> None:
        for key in {claim.node_key for claim in claims}:
            if node := self.cache.fleet.get(key):
                self.cache.claims.confirm(node, self.now)


def resources_on(node: HostState, request: Request) -> dict[str, int]:
    """What one instance of the request takes from this node."""
    demand = request.demand
    if demand.resources_without_pcpu is not None and PCPU not in node.report.inventories:
        return demand.resources_without_pcpu
    return demand.resources
