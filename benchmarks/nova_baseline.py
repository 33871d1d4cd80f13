"""Nova's own filters and weighers, on the same fleet and with no database or Placement."""

import gc

import tests.nova.conftest  # noqa: F401  (before Nova, which would probe the network)

# isort: split
from nova import objects

from benchmarks import workload
from benchmarks.measure import timed
from tests.nova import oracle


class NovaBaseline:
    def __init__(self, reports, candidates=None):
        """With `candidates`, it sees only so many hosts, as after Placement's answer."""
        reports, racks = list(reports), {}
        for rack in workload.racks(len(reports)):
            racks |= dict.fromkeys(rack["hosts"], (objects.Aggregate(**rack),))
        reports = reports[:candidates]
        self._hosts = [oracle.host_state(report, racks[report["host"]]) for report in reports]
        self.config = None
        # Neither side should pay for the collector walking these millions of objects.
        gc.freeze()

    def time(self, arguments):
        spec = objects.RequestSpec.obj_from_primitive(arguments["spec_obj"])
        for host in self._hosts:
            host.allocation_candidates = [{"mappings": {}}]
        with oracle.nova_host_manager(self.config) as manager:
            return timed(self._filter_and_weigh, manager, spec)

    def _filter_and_weigh(self, manager, spec):
        passing = manager.get_filtered_hosts(self._hosts, spec)
        if not manager.get_weighed_hosts(passing, spec):
            raise RuntimeError("Nova found no host")
