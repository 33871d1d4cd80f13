"""Hosts that build what several workers tell them to, report it, and fail."""

import contextlib
import dataclasses
import itertools

from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.model.hardware import FitRules
from scheduler_worker.state.hardware.fit import consume
from tests.support.builders import Clock, Service, new_uuids, report
from tests.support.hardware import cell, host_hardware, pool
from tests.support.holds import GB, Site

FILTERS = [
    "ComputeFilter",
    "NUMATopologyFilter",
    "PciPassthroughFilter",
    "ServerGroupAffinityFilter",
    "ServerGroupAntiAffinityFilter",
]


@dataclasses.dataclass
class Host:
    name: str
    rack: str
    gigabytes: int = 8
    vcpus: int = 64
    # Each of its two NUMA cells has so many dedicated CPUs.
    pins: int = 0
    devices: int = 0
    zone: str = "nova"
    fields: dict = dataclasses.field(default_factory=dict)
    # For each instance, the arguments of `spec` and the request that was read from them.
    instances: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        memory = self.gigabytes * GB // 2
        self._cells = [cell(id, dedicated=self.pins, memory=memory) for id in (0, 1) if self.pins]
        self.hardware = host_hardware(*self._cells, pools=[pool(self.devices)])

    def build(self, uuid, asked, request):
        """As a compute would, it chooses cells for itself, and fails if it lacks the room."""
        self.instances[uuid] = asked, request
        assert self.used("memory_mb") <= self.gigabytes * GB and self.used("vcpus") <= self.vcpus
        if request.hardware:
            self.hardware = consume(self.hardware, request.hardware, FitRules(1, 1))
            assert self.hardware

    def used(self, size):
        return sum(getattr(request.flavor, size) for _, request in self.instances.values())

    def report(self):
        cells = [
            given | {"pinned_cpus": list(now.pinned_cpus), "memory_usage": now.memory_usage}
            for given, now in zip(self._cells, self.hardware.cells, strict=True)
        ]
        return report(
            self.name,
            vcpus=self.vcpus,
            cpu_allocation_ratio=1,
            memory_mb=self.gigabytes * GB,
            vcpus_used=self.used("vcpus"),
            memory_mb_used=self.used("memory_mb"),
            local_gb=None,
            instances=[described(uuid, asked) for uuid, (asked, _) in self.instances.items()],
            labels={"rack": self.rack, "availability_zone": self.zone},
            numa_cells=cells,
            # As in Nova, a pool that has no free device is not reported.
            pci_device_pools=[pool(each.count) for each in self.hardware.pools if each.count],
            **self.fields,
        )


def described(uuid, asked):
    """The entry of a report for an instance. `asked` has arguments of `spec`."""
    request = {"vcpus": 1, "memory_mb": GB, "root_gb": 10}
    same = ("vcpus", "memory_mb", "extra_specs", "availability_zone")
    request |= {name: asked[name] for name in same if name in asked}
    if "pci_requests" in asked:
        request["spec"] = {"pci_requests": asked["pci_requests"]}
    if group := asked.get("instance_group"):
        (scope,) = asked.get("scheduler_hints", {}).get("group_scope", ["host"])
        request["group"] = {"id": group["uuid"], "policy": group["policy"], "scope": scope}
    return {"uuid": uuid, "project_id": "project", "request": request}


class FailingFleet:
    """Its workers share a ledger, and take the calls in turn."""

    def __init__(self, hosts, scope, folder=None, workers=1, **failover):
        self.hosts = {host.name: host for host in hosts}
        self.scope = scope
        self._options = {
            "config": {"failover": {"scope": scope, **failover}},
            "ledger_url": f"sqlite:///{folder}/ledger" if folder else "sqlite://",
            "clock": Clock(),
            "enabled_filters": FILTERS,
        }
        self.workers = [self._new_worker() for _ in range(workers)]
        self._turns = itertools.count()
        self._unreported = set()

    def _new_worker(self):
        return Site(*(host.report() for host in self.hosts.values()), **self._options)

    @property
    def worker(self):
        return self.workers[next(self._turns) % len(self.workers)]

    def restart(self):
        self.close()
        self.workers = [self._new_worker() for _ in self.workers]

    def close(self):
        for worker in self.workers:
            worker.scheduler.close()

    def publish(self):
        """The hosts that have changed report, and the workers do a round of their upkeep."""
        reports = [self.hosts[name].report() for name in sorted(self._unreported)]
        self._unreported.clear()
        for worker in self.workers:
            worker.report(*reports)
        for worker in self.workers:
            Service.of(worker.scheduler).keep_up()

    def boot(self, **asked):
        """Returns the new instance's UUID, or None if it is refused. No host reports it yet."""
        (uuid,) = new_uuids(1)
        with contextlib.suppress(NoValidHost):
            self._place(uuid, asked)
            return uuid

    def _place(self, uuid, asked, **more):
        worker = self.worker
        (name,) = worker.select(uuids=[uuid], **asked | more)
        self.hosts[name].build(uuid, asked, worker.request(**asked))
        self._unreported.add(name)
        return name

    def delete(self, uuid):
        host = self.host_of(uuid)
        _, request = host.instances.pop(uuid)
        assert not request.hardware
        self._unreported.add(host.name)

    def host_of(self, uuid):
        return next(host for host in self.hosts.values() if uuid in host.instances)

    def domains(self):
        by_name = {}
        for host in self.hosts.values():
            by_name.setdefault(host.name if self.scope == "host" else host.rack, []).append(host)
        return by_name

    def take_out(self, hosts, **state):
        for host in hosts:
            host.fields = {**host.fields, "enabled": False, **state}
            self._unreported.add(host.name)
        self.publish()

    def evacuate(self, uuid, source):
        """Returns the new host's name, or raises NoValidHost. The old one goes on listing it."""
        asked, _ = source.instances[uuid]
        return self._place(uuid, asked, ignore_hosts=[source.name])

    def status(self):
        """The reserve as each worker sees it after a round."""
        self.publish()
        return [worker.scheduler.reserve.status for worker in self.workers]
