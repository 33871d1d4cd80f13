"""Builders of hosts with measured load. A host has 100 vCPUs, so busy CPUs are percentages."""

from tests.support.builders import instance
from tests.support.plans import host

GB = 1024


def busy(uuid, cpus, gigabytes=1, vcpus=None, **details):
    """An instance, paired with the CPUs that it keeps busy."""
    return instance(uuid, gigabytes * GB, vcpus or int(cpus) + 1, **details), cpus


def measured(name, cpu, *guests, **fields):
    """A report with a load. What its guests do not account for is the host's own."""
    load = {"cpu": cpu, "instances": {entry["uuid"]: cpus for entry, cpus in guests}}
    sizes = {"vcpus": 100, "memory_mb": 256 * GB, "load": load}
    return host(name, *(entry for entry, _ in guests), **sizes | fields)
