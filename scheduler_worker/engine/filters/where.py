"""Finds the nodes that `--where KEY=VALUE` stands for, in listings, plans and what-if questions."""

from collections.abc import Sequence

import numpy as np

from scheduler_worker.engine.filters.spelling import did_you_mean, suggest
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.state.columns.table import Mask
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.fleet.state import ZONE_KEY, HostState
from scheduler_worker.state.topology.domains import Domains

Conditions = Sequence[tuple[str, str]]

# These keys work too, unless a label or an aggregate gives them a meaning of its own.
_HOST_KEY, _SHORT_ZONE_KEY = "host", "zone"


def nodes_named(fleet: Fleet, name: str) -> tuple[HostState, ...]:
    """Returns the nodes of the host or node with this name. Raises InvalidRequest.

    It suggests no other name, as comparing with every host would keep a worker's calls waiting.
    """
    if nodes := fleet.named(name):
        return nodes
    raise InvalidRequest(f"No host is named {name!r}, or it has not reported for a long time.")


def nodes_where(fleet: Fleet, conditions: Conditions) -> Mask:
    """Returns the nodes that meet every condition. Raises InvalidRequest if none does."""
    found = fleet.everywhere()
    for key, value in conditions:
        found &= _nodes_with(fleet, key, value)
    if conditions and not found.any():
        hints = (_hint(fleet, *each) for each in conditions if not _nodes_with(fleet, *each).any())
        raise InvalidRequest(
            f"No host has {' and '.join(map('='.join, conditions))}.{next(hints, '')}"
        )
    return found


def metadata_key(fleet: Fleet, typed: str) -> str:
    return ZONE_KEY if typed == _SHORT_ZONE_KEY and not fleet.has_scope(typed) else typed


def hint_of_key(fleet: Fleet, typed: str) -> str:
    """Returns a question to end a message about a key that no host has, or an empty string."""
    keys = {*fleet.metadata_keys(), ZONE_KEY, _SHORT_ZONE_KEY, _HOST_KEY}
    return did_you_mean(suggest([typed], keys))


def _nodes_with(fleet: Fleet, key: str, value: str) -> Mask:
    if key == _HOST_KEY and not fleet.has_scope(key):
        return fleet.mask_of(fleet.nodes_of(value))
    if not fleet.has_scope(key := metadata_key(fleet, key)):
        return fleet.mask_of(())
    domains = Domains.by_metadata(fleet, key)
    chosen = np.zeros(domains.size, np.bool_)
    chosen[domains.ids([value])] = True
    return domains.touching(chosen)


def _hint(fleet: Fleet, key: str, value: str) -> str:
    if not fleet.has_scope(key := metadata_key(fleet, key)):
        return hint_of_key(fleet, key)
    values = set[str]().union(*map(Domains.by_metadata(fleet, key).of, fleet.nodes))
    return did_you_mean(suggest([value], values))
