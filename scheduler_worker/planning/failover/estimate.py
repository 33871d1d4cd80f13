"""Estimates how many more instances of a kind fit beside the reserve, without placing any.

Suppose that a domain fails after X instances have been added. The other domains must then hold all
X of them, and the fallbacks of what the domain ran before. So X is at most their room less those
fallbacks, and the domain for which that is least sets the limit.
"""

from collections.abc import Mapping

import numpy as np

from scheduler_worker.planning.failover.kinds import amounts_of
from scheduler_worker.planning.failover.reserve import Reserve
from scheduler_worker.plugin import Column, Mask, Request
from scheduler_worker.state.columns.table import Rows


class RoomBesideReserve:
    """It is low where the scheduler would find better fallbacks, and high where it packs worse."""

    def __init__(self, reserve: Reserve, request: Request, room: Column) -> None:
        """`room` is how many each node could take with no reserve, which must be up to date."""
        self._reserve, self._request, self._room = reserve, request, room
        domains = list(reserve.domains.by_name.values())
        self._domain_count = len(domains)
        members = [(number, x.row) for number, each in enumerate(domains) for x in each.nodes]
        self._member_domains, self._member_rows = _pairs(members)

        # These have an entry for each node to which a domain would send instances.
        sent = [
            (number, node.row, load.amounts)
            for number, each in enumerate(domains)
            for node, load in each.fallbacks.loads.items()
        ]
        self._senders, self._receivers = _pairs([each[:2] for each in sent])
        resources = reserve.reserved.columns.keys()
        loads = {name: np.array([each[2].get(name, 0) for each in sent]) for name in resources}
        self._lost_to_fallbacks = room[self._receivers] - self._room_less(loads, self._receivers)
        # While the reserve is short, nothing grows on the nodes that the homeless could use.
        self._open = room * ~reserve.wanted

    def on(self, nodes: Mask) -> int:
        """The estimate for instances that may use only these nodes, such as those of a zone."""
        room, count = self._room * nodes, self._domain_count
        own = np.bincount(self._member_domains, room[self._member_rows], count)
        lost = np.bincount(self._senders, self._lost_to_fallbacks * nodes[self._receivers], count)
        return int(max(min(self._open[nodes].sum(), room.sum() - (own + lost).max()), 0))

    def _room_less(self, kept: Mapping[str, Column], rows: Rows) -> Column:
        """Returns the room of these nodes, if each of them kept those amounts."""
        room, free = self._room[rows], self._reserve.room.free
        has_pcpu = self._reserve.cache.fleet.by_has_pcpu.among([True])[rows]
        for kind_of_node, amounts in enumerate(amounts_of(self._request)):
            for resource, amount in amounts.items():
                if amount and resource in kept:
                    left = np.floor((free(resource)[rows] - kept[resource]) / amount).clip(min=0)
                    room = np.where(has_pcpu == kind_of_node, np.minimum(room, left), room)
        return room


def _pairs(pairs: list[tuple[int, int]]) -> Rows:
    """Returns two rows: the first of each pair, and the second."""
    return np.array(pairs, np.intp).reshape(-1, 2).T
