"""Nova's own host manager, filters and weighers, fed with our reports in place of a database."""

import contextlib
import copy
import datetime
import json
from collections import Counter
from unittest import mock

import nova.conf
from nova import objects
from nova.scheduler import host_manager, manager, utils
from oslo_serialization import jsonutils
from oslo_utils import timeutils

from tests.nova import hardware_cases

CONF = nova.conf.CONF
objects.register_all()


@contextlib.contextmanager
def nova_host_manager(config=None):
    """A HostManager under these options, given by section. It opens no database."""
    sections = {"DEFAULT": {"service_down_time": 3600}, **(config or {})}
    with contextlib.ExitStack() as stack:
        for section, options in sections.items():
            group = None if section == "DEFAULT" else section
            for name, value in options.items():
                CONF.set_override(name, value, group)
                stack.callback(CONF.clear_override, name, group)
        for owner, name in (
            (host_manager.HostManager, "refresh_cells_caches"),
            (host_manager.HostManager, "_init_aggregates"),
            (host_manager.HostManager, "_init_instance_info"),
            # ImagePropertiesWeigher would load what our instances carry already.
            (objects.CellMapping, "get_by_uuid"),
            (objects.InstanceList, "fill_metadata"),
        ):
            stack.enter_context(mock.patch.object(owner, name, lambda *args: None))
        stack.enter_context(
            mock.patch(
                "nova.context.target_cell", lambda context, _: contextlib.nullcontext(context)
            )
        )
        yield host_manager.HostManager()


def host_state(report, aggregates=(), is_up=True):
    """Nova's HostState for one of our reports. `aggregates` are Nova's objects."""
    node = _compute_node(report)
    state = host_manager.HostState(node.host, node.hypervisor_hostname, report.get("cell_uuid"))
    seen = timeutils.utcnow() - datetime.timedelta(days=0 if is_up else 1)
    service = {
        "host": node.host,
        "binary": "nova-compute",
        "disabled": not report.get("enabled", True),
        "forced_down": False,
        "last_seen_up": seen,
    }
    instances = [_instance(entry) for entry in report.get("instances") or ()]
    state.update(node, service, list(aggregates), {each.uuid: each for each in instances})
    state.allocation_candidates = [{"mappings": {}}]
    return state


def _compute_node(report):
    given = {
        "uuid": "00000000-0000-4000-8000-000000000000",
        "hypervisor_hostname": report["host"],
        "host_ip": None,
        "hypervisor_type": "QEMU",
        "hypervisor_version": 0,
        "disk_available_least": None,
        "cpu_allocation_ratio": 4.0,
        "ram_allocation_ratio": 1.0,
        "disk_allocation_ratio": 1.0,
        "vcpus_used": 0,
        "memory_mb_used": 0,
        "local_gb_used": 0,
        "stats": {},
        "numa_cells": None,
        "pci_device_pools": [],
        **report,
    }
    topology = hardware_cases.nova_numa_topology(given)
    measured = {"timestamp": "2026-01-01T00:00:00", "source": "test"}
    translated = {
        "updated_at": None,
        "free_ram_mb": given["memory_mb"] - given["memory_mb_used"],
        "free_disk_gb": given["local_gb"] - given["local_gb_used"],
        "cpu_info": json.dumps(given.get("cpu_info", {})),
        "numa_topology": topology and topology._to_json(),
        "pci_device_pools": hardware_cases.nova_pci_pools(given),
        "supported_hv_specs": [
            objects.HVSpec.from_list(triple) for triple in given.get("supported_instances", ())
        ],
        "metrics": json.dumps(
            [
                objects.MonitorMetric(name=name, value=value, **measured).to_dict()
                for name, value in given.get("metrics", {}).items()
            ]
        ),
    }
    same = {key: given[key] for key in given.keys() & objects.ComputeNode.fields.keys()}
    return objects.ComputeNode(**same | translated)


def _instance(entry):
    entry = {"uuid": entry} if isinstance(entry, str) else entry
    properties = entry.get("image_properties", {})
    return objects.Instance(
        uuid=entry["uuid"],
        image_ref="",
        system_metadata={f"image_{key}": value for key, value in properties.items()},
    )


def request_spec(flavor, image=None, image_id=None, **fields):
    """A RequestSpec. `flavor` holds a Flavor's fields, and `image` an image's properties."""
    sizes = {"id": 1, "name": "flavor", "ephemeral_gb": 0, "swap": 0, "extra_specs": {}}
    named = {"id": image_id} if image_id else {}
    unset = ("ignore_hosts", "force_hosts", "force_nodes", "requested_destination")
    defaults = {
        **dict.fromkeys((*unset, "instance_group", "numa_topology", "pci_requests")),
        "instance_uuid": "00000000-0000-4000-8000-000000000000",
        "project_id": "project",
        "scheduler_hints": {},
        "requested_resources": [],
        "is_bfv": False,
    }
    return objects.RequestSpec(
        flavor=objects.Flavor(**sizes | flavor),
        image=objects.ImageMeta.from_dict({**named, "properties": image or {}}),
        **defaults | fields,
    )


def as_sent(nova_object):
    """The object as it arrives over the bus."""
    return json.loads(jsonutils.dumps(nova_object.obj_to_primitive()))


class Node:
    """A HostState, and what Placement would know of the same node."""

    def __init__(self, report, is_up=True):
        self.state = host_state(report, is_up=is_up)
        self.traits = set(report.get("traits", ()))
        self.totals, self.free = Counter(), Counter()
        for resource, figure, ratio in (
            ("VCPU", "vcpus", self.state.cpu_allocation_ratio),
            ("MEMORY_MB", "memory_mb", self.state.ram_allocation_ratio),
            ("DISK_GB", "local_gb", self.state.disk_allocation_ratio),
        ):
            self.totals[resource] = report[figure]
            self.free[resource] = report[figure] * ratio - report.get(f"{figure}_used", 0)
        for resource, inventory in report.get("inventories", {}).items():
            self.totals[resource] = self.free[resource] = inventory["total"]

    def is_candidate(self, demand):
        group = demand.get_request_group(None)
        return (
            group.required_traits <= self.traits
            and not group.forbidden_traits & self.traits
            and all(
                amount <= min(self.totals[resource], self.free[resource])
                for resource, amount in group.resources.items()
            )
        )

    def consume(self, spec, demand):
        manager.SchedulerManager._consume_selected_host(self.state, spec, spec.instance_uuid)
        # Nova would learn of the instance from the compute host, before the next request.
        self.state.instances[spec.instance_uuid] = _instance(spec.instance_uuid)
        self.free.subtract(demand.get_request_group(None).resources)

    def copy(self):
        """As a new request would find it: Nova's filters leave their marks on a HostState."""
        twin = copy.copy(self)
        twin.free, twin.state = self.free.copy(), copy.copy(self.state)
        twin.state.limits, twin.state.allocation_candidates = {}, [{"mappings": {}}]
        twin.state.instances = dict(self.state.instances)
        twin.state.pci_stats = copy.copy(self.state.pci_stats)
        twin.state.pci_stats.pools = copy.deepcopy(self.state.pci_stats.pools)
        return twin


def placement_demand(spec):
    return utils.ResourceRequest.from_request_spec(spec)
