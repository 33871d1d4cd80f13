"""A node's row in `host list`, whether a worker gives it or a command reads a fleet file."""

import math
from typing import Any

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.model.text import duration
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.fleet.state import HostState, split_values
from scheduler_worker.state.topology.domains import RACK_KEY

_NO_REASON = {
    "disabled": "no reason was given",
    "down": "its compute service is down",
    "stale": "there is no recent news of it",
}


def host_summary(node: HostState, cache: HostCache, now: float) -> dict[str, Any]:
    """Used figures include claims, and limits include overcommit. A null limit is none."""
    load, expected_load = cache.fleet.load_in_percent(node, now)
    state = cache.state_of(node, now)
    is_over_the_limit = cache.fleet.loads.present.item(node.row) > cache.fleet.settings.load.hot
    pools = node.report.shared_pools
    return {
        "host": node.host,
        "nodename": node.nodename,
        "state": state,
        "why_not_up": _why_not_up(node, state, now),
        "zones": sorted(node.zones),
        "racks": sorted(split_values(node.metadata_values(RACK_KEY)) - {""}),
        "report_age": round(now - node.reported_at, 1),
        "load": load,
        "expected_load": expected_load,
        # Nova's own count lags behind the list, and stands still while a host is down.
        "instances": (node.num_instances if node.report.instances is None else node.instance_count)
        - node.reserved_count,
        "resources": {
            name: {
                "used": amounts.used + sum(x.size - x.free for x in node.pools_of(name)),
                "limit": None if math.isinf(amounts.usable) else amounts.usable * amounts.ratio,
            }
            for name, amounts in node.resource_usage().items()
        },
        "held_resources": dict(node.reserved),
        "is_hot": state == "up" and load is not None and is_over_the_limit,
    } | ({"shared_pools": plain(pools)} if pools else {})


def _why_not_up(node: HostState, state: str, now: float) -> str | None:
    if state == "up":
        return None
    if state == "stale" and node.report.outage != "stale":
        return f"no report for {duration(now - node.reported_at)}"
    return node.report.disabled_reason or _NO_REASON[state]
