"""The calls for holds on a scheduler, with no broker between."""

from scheduler_worker.service.api.holds import HoldsApi
from scheduler_worker.service.holds import Holds
from scheduler_worker.service.inspector import Inspector
from tests.support.builders import spec


def member(name="vm", count=1, **fields):
    """Other keyword arguments are those of `spec`."""
    return {"name": name, "count": count, "spec_obj": spec(**fields)}


def rule(policy, *members, **fields):
    return {"members": list(members), "policy": policy, **fields}


def hint(name, member=None):
    return {"scheduler_hints": {"hold": [name], **({"member": [member]} if member else {})}}


class Desk:
    def __init__(self, scheduler, reader):
        self.inspector = Inspector(scheduler)
        self._api = HoldsApi(Holds(scheduler, self.inspector), reader)

    def create(self, name, *members, **more):
        return self._api.create_hold({}, name=name, members=list(members), **more)

    def show(self, name):
        return self._api.show_hold({}, name)

    def delete(self, name):
        self._api.delete_hold({}, name)

    def names(self):
        return [hold["name"] for hold in self._api.list_holds({})]

    def hosts(self, name, state="free"):
        return [slot["host"] for slot in self.show(name)["slots"] if slot["state"] == state]
