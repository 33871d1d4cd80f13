"""The calls for holds on a scheduler, with no broker between."""

from scheduler_worker.service.api.holds import HoldsApi
from scheduler_worker.service.holds.operations import Holds
from tests.support.builders import Cloud, Service, new_uuids, report, spec

GB = 1024
MOVE = {"requested_destination": {"cell": {"uuid": "cell"}}}


def member(name="vm", count=1, **fields):
    """Other keyword arguments are those of `spec`."""
    return {"name": name, "count": count, "spec_obj": spec(**fields)}


def rule(policy, *members, **fields):
    return {"members": list(members), "policy": policy, **fields}


def hint(name, member=None):
    return {"scheduler_hints": {"hold": [name], **({"member": [member]} if member else {})}}


class Desk:
    def __init__(self, scheduler, reader):
        self._service = service = Service.of(scheduler)
        self.inspector = service.inspector
        self._api = HoldsApi(Holds(scheduler, service.inspector, service.upkeep), reader)

    def create(self, name, *members, **more):
        return self._api.create_hold({}, name=name, members=list(members), **more)

    def show(self, name):
        return self._api.show_hold({}, name)

    def delete(self, name):
        self._api.delete_hold({}, name)

    def names(self):
        return [hold["name"] for hold in self.list()]

    def list(self):
        return self._api.list_holds({})

    def set(self, name, **changes):
        return self._api.set_hold({}, name=name, **changes)

    def hosts(self, name, state="free"):
        """After the worker's next round of upkeep."""
        self._service.keep_up()
        return [slot["host"] for slot in self.show(name)["slots"] if slot["state"] == state]


def host(name, *instances, gigabytes=4, used=None, rack=None, **fields):
    """Each instance takes a gigabyte, unless `used` says otherwise."""
    used = len(instances) if used is None else used
    return report(
        name,
        memory_mb=gigabytes * GB,
        memory_mb_used=used * GB,
        instances=list(instances),
        labels={"rack": rack or name},
        **fields,
    )


class Site(Cloud):
    def __init__(self, *reports, **options):
        super().__init__(*reports, **options)
        self.holds = Desk(self.scheduler, self.reader)

    def report(self, *reports):
        self.clock.now += 0.001
        super().report(*reports)

    def room(self, **fields):
        return self.holds.inspector.capacity(self.request(**fields)).instances

    def build(self, **fields):
        """An instance that its host reports, as the only one there."""
        (uuid,) = new_uuids(1)
        (name,) = self.select(uuids=[uuid], **fields)
        self.report(host(name, uuid, rack=self.node(name).report.facts.labels["rack"]))
        return uuid, name
