"""Puts servers through a release's own checks before each kind of move.

This runs in that release's environment. It reads its questions as JSON, and prints Nova's
answers. Only the databases and the other services are replaced.
"""

import contextlib
import importlib
import importlib.util
import json
import sys
from unittest import mock

from oslo_utils import netutils

# Nova's options would otherwise look for a route to the outside.
netutils.get_my_ipv4, netutils.get_my_ipv6 = lambda: "127.0.0.1", lambda: "::1"
objects = importlib.import_module("nova.objects")
objects.register_all()
api, exception, hardware, live_migrate, network = (
    importlib.import_module(f"nova.{name}")
    for name in (
        "compute.api",
        "exception",
        "virt.hardware",
        "conductor.tasks.live_migrate",
        "network.model",
    )
)
VERSION = objects.service.SERVICE_VERSION
UUID = "00000000-0000-4000-8000-000000000001"


class Accepted(Exception):
    """The API loads the RequestSpec once it has no more objections."""


def build(server):
    specs = server.get("extra_specs", {})
    ports = [network.VIF(vnic_type=server["port"])] if "port" in server else []
    devices = [objects.InstancePCIRequest(**each) for each in server.get("pci_requests", ())]
    resources = [objects.Resource(resource_class=name) for name in server.get("resources", ())]
    instance = objects.Instance(
        uuid=UUID,
        host="a",
        project_id="p",
        user_id="u",
        image_ref="",
        locked=False,
        launched_at="2030-01-01T00:00:00Z",
        vm_state=server["state"],
        task_state=server.get("task"),
        power_state=server.get("power_state", 1),
        flavor=objects.Flavor(id=1, name="f", vcpus=1, memory_mb=1024, extra_specs=specs),
        # Encrypted memory needs these two.
        system_metadata={"image_hw_firmware_type": "uefi", "image_hw_machine_type": "q35"},
        info_cache=objects.InstanceInfoCache(network_info=network.NetworkInfo(ports)),
        pci_requests=objects.InstancePCIRequests(requests=devices),
        resources=objects.ResourceList(objects=resources),
    )
    instance.services = objects.ServiceList(objects=[objects.Service(binary="nova-compute")])
    return instance


@contextlib.contextmanager
def databases(server):
    answers = {
        "service.get_minimum_version_all_cells": VERSION,
        "Service.get_minimum_version": VERSION,
        "Service.get_by_host_and_binary": objects.Service(),
        "Service.get_by_compute_host": None,
        "InstanceMapping.get_by_instance_uuid": mock.Mock(),
    }
    if hasattr(objects, "ShareMappingList"):
        answers["ShareMappingList.get_by_instance_uuid"] = server.get("shares", [])
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(f"nova.objects.{name}", return_value=answer))
        stack.enter_context(mock.patch("nova.context.target_cell"))
        spec = "nova.objects.RequestSpec.get_by_instance_uuid"
        stack.enter_context(mock.patch(spec, side_effect=Accepted))
        yield


def refusal(kind, server):
    """The name of the exception with which the API or the conductor refuses, or None."""
    instance, context, nova = build(server), mock.Mock(), mock.MagicMock()
    nova.servicegroup_api.service_is_up.return_value = kind != "evacuate"
    try:
        with databases(server), contextlib.suppress(Accepted):
            if kind == "cold":
                api.API.resize(nova, context, instance)
            elif kind == "evacuate":
                api.API.evacuate(nova, context, instance, None, None)
            else:
                with contextlib.suppress(Accepted):
                    api.API.live_migrate(nova, context, instance, None, None, None)
                task = mock.Mock(instance=instance)
                live_migrate.LiveMigrationTask._check_instance_is_active(task)
                live_migrate.LiveMigrationTask._check_can_migrate_specific_resources(task)
                live_migrate.LiveMigrationTask._check_can_migrate_pci(task, "a", "b")
    except exception.NovaException as error:
        return type(error).__name__
    return None


def reads_tpm_secret_as_the_caller(server):
    if not importlib.util.find_spec("nova.vtpm"):
        return True
    caller, vtpm = object(), importlib.import_module("nova.vtpm")
    with mock.patch("nova.context.get_nova_service_user_context"):
        return vtpm.get_request_context(caller, build(server).flavor) is caller


def page_size(wanted, mempages):
    """What a claim on a host with these pages gives to a guest of 1 GiB."""
    pages = [objects.NUMAPagesTopology(reserved=0, **each) for each in mempages]
    usage = {"cpu_usage": 0, "memory_usage": 0, "pinned_cpus": set(), "pcpuset": set()}
    cell = objects.NUMACell(id=0, cpuset={0}, siblings=[{0}], memory=65536, mempages=pages, **usage)
    instance = build({"state": "active", "extra_specs": {"hw:mem_page_size": wanted}})
    guest = hardware.numa_get_constraints(instance.flavor, instance.image_meta)
    # Later releases also want the providers of PCI devices.
    extra = {"provider_mapping": None} if VERSION > 64 else {}
    fitted = hardware.numa_fit_instance_to_host(objects.NUMATopology(cells=[cell]), guest, **extra)
    return fitted and fitted.cells[0].pagesize


if __name__ == "__main__":
    asked = json.load(sys.stdin)
    answers = {
        "service_version": VERSION,
        "source": api.__file__.removesuffix("compute/api.py"),
        "has_shares": hasattr(api, "block_shares_not_supported"),
        "refusals": [refusal(*each) for each in asked["moves"]],
        "as_the_caller": [reads_tpm_secret_as_the_caller(server) for _, server in asked["moves"]],
        "page_sizes": [page_size(*each) for each in asked["pages"]],
    }
    json.dump(answers, sys.stdout)
