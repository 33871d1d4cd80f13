"""Puts the hosts of a roll in the order in which they are tried for a round."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from scheduler_worker.plugin import Column, Mask
from scheduler_worker.state.columns.table import Rows
from scheduler_worker.state.fleet.fleet import Fleet


class HostOrder:
    """Numbers the hosts of a roll, so that each round can sort them as columns.

    A mask of this class has an entry for each host, and not for each node.
    """

    def __init__(self, fleet: Fleet, domains: Sequence[Sequence[str]]) -> None:
        self._fleet = fleet
        self._names = np.array([host for hosts in domains for host in hosts], object)
        self._numbers = {host: number for number, host in enumerate(self._names)}
        self._domain_of_host = np.repeat(np.arange(len(domains)), list(map(len, domains)))
        # The nodes of all other hosts have the number after the last.
        others = len(self._names)
        self._host_of_row = np.array([self._numbers.get(x.host, others) for x in fleet.nodes], int)

    def numbers(self, hosts: Iterable[str]) -> Rows:
        return np.fromiter(map(self._numbers.__getitem__, hosts), np.intp)

    def names(self, numbers: Rows) -> list[str]:
        names: list[str] = self._names[numbers].tolist()
        return names

    def mask_of(self, hosts: Iterable[str]) -> Mask:
        mask = np.zeros(len(self._names), np.bool_)
        mask[self.numbers(hosts)] = True
        return mask

    def by_node(self, numbers: Rows, values: Column) -> Column:
        """Gives each node of these hosts its host's value, and every other node NaN."""
        by_host = np.full(len(self._names) + 1, np.nan)
        by_host[numbers] = values
        return by_host.take(self._host_of_row)

    def emptiest_first(self, among: Mask) -> Iterator[Rows]:
        """Yields each domain's hosts. Hosts and domains go by their number of instances."""
        hosts = among.nonzero()[0]
        counts = np.bincount(self._host_of_row, self._fleet.figures.num_instances)[hosts]
        domains = self._domain_of_host[hosts]
        totals = np.bincount(domains, counts)
        for domain in np.argsort(totals, kind="stable"):
            # The hosts of a domain have consecutive numbers.
            part = slice(*np.searchsorted(domains, [domain, domain + 1]))
            if part.start < part.stop:
                # A count fits in 16 bits, and numpy sorts those in linear time.
                small = counts[part].clip(max=np.iinfo(np.uint16).max).astype(np.uint16)
                yield hosts[part][np.argsort(small, kind="stable")]
