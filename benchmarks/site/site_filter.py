"""The least that a filter written for Nova can do."""

from nova.scheduler import filters


class TrivialFilter(filters.BaseHostFilter):
    def host_passes(self, host_state, spec_obj):
        return host_state.free_ram_mb > 0
