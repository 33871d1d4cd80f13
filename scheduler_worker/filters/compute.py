"""Filters on the state of the compute service."""

import numpy as np

from scheduler_worker.plugin import Filter, HostState, Mask, Request, Search


class AllHostsFilter(Filter):
    once_per_request = True

    def mask(self, search: Search) -> Mask:
        return np.ones(len(search.fleet), np.bool_)


class ComputeFilter(Filter):
    once_per_request = True

    def mask(self, search: Search) -> Mask:
        return search.fleet.is_up(search.now)

    def requirement(self, request: Request) -> str:
        return "a compute service that is up and enabled"

    def why_not(self, host: HostState, search: Search) -> str:
        if not host.report.enabled:
            return f"is disabled: {host.report.disabled_reason or 'no reason given'}"
        return f"last reported {search.now - host.reported_at:.0f} s ago"
