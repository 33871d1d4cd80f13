"""Hosts that take their disk from shared pools."""

from tests.support.builders import instance
from tests.support.plans import host


def pooled(name, *instances, free, own=0, read_at=1, uuids=("ceph",), **fields):
    """A host with `own` GB of disk to itself, and pools of 1,000 GB."""
    pools = [
        {"uuid": x, "resource": "DISK_GB", "size": 1000, "free": free, "read_at": read_at}
        for x in uuids
    ]
    disk = {"total": own + 1000 * len(pools), "used": 0, "allocation_ratio": 1}
    return host(name, *instances, inventories={"DISK_GB": disk}, shared_pools=pools, **fields)


def guest(name):
    return instance(name, root_gb=40)
