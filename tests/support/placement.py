"""Placement's consumers and their generations, in memory. It never runs out of room."""

import itertools

from scheduler_worker.model.errors import AllocationUpdateFailed
from scheduler_worker.openstack.placement.api import Consumer


class Consumers:
    def __init__(self):
        self.by_instance = {}
        # Is handed the next write, as a function: it may run it now, later or never, and raise.
        self.next_write = None
        # By instance, what happens once between a read and its answer.
        self.after_read = {}
        self.disabled_providers = set()

    def disabled(self, request_id):
        return set(self.disabled_providers)

    def providers(self, in_tree):
        return [{"uuid": in_tree}]

    def candidates(self, query, request_id):
        return []

    def consumer(self, uuid, request_id=None):
        found = self.by_instance.get(uuid, Consumer())
        if meanwhile := self.after_read.pop(uuid, None):
            meanwhile(uuid)
        return found

    def write(self, consumers, request_id=None):
        intercept, self.next_write = self.next_write, None
        if intercept:
            return intercept(lambda: self._store(consumers))
        self._store(consumers)

    def try_to_write(self, consumers, request_id):
        self.write(consumers, request_id)
        return True

    def _store(self, consumers):
        if any(self.consumer(uuid).generation != new.generation for uuid, new in consumers.items()):
            raise AllocationUpdateFailed("consumer generation conflict")
        for uuid, new in consumers.items():
            self.by_instance[uuid] = Consumer(new.allocations, (new.generation or 0) + 1)
        for uuid in itertools.filterfalse(lambda uuid: consumers[uuid].allocations, consumers):
            del self.by_instance[uuid]
