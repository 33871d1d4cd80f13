"""The state of the reserve, as operators and Prometheus are shown it."""

import numpy as np

from scheduler_worker.model.text import counted, ram_size
from scheduler_worker.model.value import Value
from scheduler_worker.planning.failover.fallbacks import Domain
from scheduler_worker.planning.failover.kinds import INSTANCES
from scheduler_worker.planning.failover.reserve import Reserve
from scheduler_worker.planning.moves.guests import unlisted
from scheduler_worker.plugin import HostState
from scheduler_worker.state.fleet.fleet import Change
from scheduler_worker.state.topology.domains import Domains


class ReserveStatus(Value, frozen=True):
    scope: str
    # All the nodes together keep this much of each resource class.
    reserved: dict[str, int]
    # The failure of any of so many domains would leave instances without room.
    short_domains: int
    # This is the one that lacks most, such as "rack r1", and what would find no room if it failed.
    worst_domain: str | None
    short_instances: int
    short_memory_mb: int
    # No room is kept for these instances: none would help them, or their size is not known.
    unrebuildable: int
    unknown: int
    # These nodes lack the key of the scope, so each host among them is a domain by itself.
    nodes_without_key: int

    def shortfall_in_words(self) -> str:
        others = self.short_domains - 1
        return (
            f"The reserve for failures is short: if {self.worst_domain} failed, there would be no "
            f"room for {self.short_instances} of its instances, with "
            f"{ram_size(self.short_memory_mb)} of RAM."
        ) + (
            f" Room is also lacking for {counted(others, f'other {self.scope}')}." if others else ""
        )


def status_of(reserve: Reserve) -> ReserveStatus:
    """The reserve must be up to date."""
    fleet, scope, worst = reserve.cache.fleet, reserve.scope, reserve.worst
    totals = {name: int(column.sum()) for name, column in reserve.reserved.columns.items()}
    has_key = fleet.everywhere() if scope == "host" else Domains.by_metadata(fleet, scope).has_any
    return ReserveStatus(
        scope,
        _resources_in(totals),
        len(reserve.short),
        name_of(worst, scope) if worst else None,
        *(worst.fallbacks.shortfall if worst else (0, 0)),
        reserve.unrebuildable,
        reserve.domains.unknown + int(fleet.derive(_unlisted, _unlisted, Change.USAGE).sum()),
        int(np.count_nonzero(~has_key)),
    )


def reserved_on(reserve: Reserve, node: HostState) -> dict[str, int]:
    return _resources_in(dict(reserve.reserved.on(node)))


def name_of(domain: Domain, scope: str) -> str:
    """Returns words such as "rack r1"."""
    is_lone_host = domain.name.startswith(",")
    return f"host {domain.name[1:]}" if is_lone_host else f"{scope} {domain.name}"


def _unlisted(node: HostState) -> int:
    """A node that does not say what it runs is taken for empty if it has nothing in use."""
    report = node.report
    used = (
        report.usage.memory_mb_used,
        report.workload.num_instances,
        *(x.used for x in report.inventories.values()),
    )
    return unlisted(node) if any(used) else 0


def _resources_in(amounts: dict[str, int]) -> dict[str, int]:
    return {name: amounts[name] for name in sorted(amounts) if amounts[name] and name != INSTANCES}
