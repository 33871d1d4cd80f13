"""Joins the allocations of calls that wait together into one write, which halves their cost."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from scheduler_worker.model.errors import AllocationUpdateFailed
from scheduler_worker.openstack.placement.api import Consumer, Placement, Refused
from scheduler_worker.service.nova.batcher import Batcher

# A larger write would cost Placement little less for each instance, and keep fewer processes busy.
INSTANCES_TO_SHARE = 12
# Callers that are too few to fill these lanes never wait for each other.
_LANES = 4
# This is about what a call spends in the worker and on the bus.
_LINGER_SECONDS = 0.003
# If a provider changes under a large write, Placement repeats all of it ten times and then gives
# up. So after such a clash with another worker, calls write alone for a while.
_ALONE_SECONDS = 5.0


class _Share(NamedTuple):
    consumers: Mapping[str, Consumer]
    request_id: str | None


class SharedWrites:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._batcher = Batcher(self._send, _LANES, _fits, _LINGER_SECONDS)
        self._alone_until = 0.0

    def write(self, consumers: Mapping[str, Consumer], request_id: str | None) -> None:
        """As `Placement.write`. Only an outage fails a caller for another's sake."""
        # Placement judges a write by its sum, so one that frees room could let another overdraw.
        is_new = all(consumer.generation is None for consumer in consumers.values())
        if is_new and time.monotonic() >= self._alone_until:
            providers = (uuid for each in consumers.values() for uuid in each.allocations)
            if self._batcher.submit(_Share(consumers, request_id), providers).result():
                return
        self._placement.write(consumers, request_id)

    def _send(self, shares: list[_Share]) -> bool:
        """Returns False if nothing was written, and each caller must find out for itself why."""
        if len(shares) == 1:
            self._placement.write(*shares[0])
            return True
        consumers = {uuid: each for share in shares for uuid, each in share.consumers.items()}
        try:
            is_written = self._placement.try_to_write(consumers, request_id=None)
        except (Refused, AllocationUpdateFailed):
            return False
        if not is_written:
            self._alone_until = time.monotonic() + _ALONE_SECONDS
        return is_written


def _fits(share: _Share, others: list[_Share]) -> bool:
    """Two attempts for one instance must write apart, so that Placement lets only one succeed."""
    taken = {uuid for other in others for uuid in other.consumers}
    has_room = len(taken) + len(share.consumers) <= INSTANCES_TO_SHARE
    return has_room and taken.isdisjoint(share.consumers)
