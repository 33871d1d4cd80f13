"""Finds in Nova's source each place that can refuse a move, and says what plans do about it."""

import ast
from collections import Counter

# By file and class, where the checks before a move begin. Calls within the class are followed.
_STARTS = {
    ("compute/api.py", "API"): "live_migrate resize evacuate",
    ("conductor/tasks/live_migrate.py", "LiveMigrationTask"): "_execute",
    ("conductor/tasks/migrate.py", "MigrationTask"): "_execute",
    ("conductor/manager.py", "ComputeTaskManager"): "rebuild_instance _cold_migrate",
    ("compute/manager.py", "ComputeManager"): "check_can_live_migrate_destination "
    "check_can_live_migrate_source _prep_resize _do_rebuild_instance",
    ("compute/claims.py", "MoveClaim"): "_test_numa_topology",
    ("virt/libvirt/driver.py", "LibvirtDriver"): "check_can_live_migrate_destination "
    "check_can_live_migrate_source check_source_migrate_data_at_dest migrate_disk_and_power_off",
}
# These only carry out a move that has passed its checks.
_NOT_FOLLOWED = {
    *("_prep_block_device", "_decode_files", "_get_mediated_device_information"),
    *("_rebuild_default_impl", "_detach_volume", "stop_instance", "_get_instance_disk_info"),
    *("power_off", "unplug_vifs", "_disconnect_volume", "_allocate_mdevs"),
    "_create_and_bind_arq_for_instance",
    # These run only if the flavor or the image changes.
    *("_check_compute_service_for_mixed_instance", "_validate_image_traits_for_rebuild"),
    "_check_auto_disk_config",
    *("_validate_flavor_image_nostatus", "_validate_flavor_image_numa_pci"),
    *("_check_quota_for_upsize", "_validate_vtpm_secret_security"),
}
_PLAIN = ("property", "staticmethod")

# Each that has been read, and what plans do about it. One is listed as often as it is written.
REVIEWED = {
    # `obstacles.TABLE` and `obstacles.STATES`. Locks do not bind an administrator, and every
    # release moves ports with extended resource requests.
    "API.live_migrate": "@check_instance_state @check_instance_lock @block_accelerators "
    "@block_port_accelerators @block_shares_not_supported @block_extended_resource_request "
    "@reject_vdpa_instances @reject_vtpm_instances @reject_legacy_vtpm_live_migration "
    "@reject_sev_instances @reject_mem_enc_instances",
    # The same. The last five are only for a new flavor.
    "API.resize": "@check_instance_state @check_instance_lock @check_instance_host "
    "@block_accelerators @block_port_accelerators @block_shares_not_supported ForbiddenWithShare "
    "@block_extended_resource_request FlavorNotFound CannotResizeToSameFlavor CannotResizeDisk "
    "ForbiddenWithAccelerators FlavorMemoryTooSmall",
    # The same. `survive` supposes that the host is down.
    "API.evacuate": "@check_instance_state @block_accelerators @block_port_accelerators "
    "@block_shares_not_supported @block_extended_resource_request @reject_vtpm_instances "
    "ComputeServiceInUse",
    # Rows of `obstacles.TABLE`. Every release has the services and port bindings that they ask for.
    "LiveMigrationTask._check_instance_is_active": "InstanceInvalidState",
    "LiveMigrationTask._check_instance_has_no_numa": "MigrationPreCheckError",
    "LiveMigrationTask._check_can_migrate_pci": "MigrationPreCheckError " * 3,
    "LiveMigrationTask._check_can_migrate_specific_resources": "MigrationPreCheckError",
    "LibvirtDriver._assert_source_can_live_migrate_mdevs": "MigrationPreCheckError",
    # `MigrationRules.limits`.
    "LiveMigrationTask._check_compatible_with_source_hypervisor": "InvalidHypervisorType "
    "DestinationHypervisorTooOld",
    "LibvirtDriver.check_can_live_migrate_destination": "MigrationPreCheckError",
    "LibvirtDriver._compare_cpu": "InvalidCPUInfo " * 2,
    "MoveClaim._test_live_migration_page_size": "reason",
    # The row `other_driver`. The others are for arguments that are never given.
    "ComputeManager._do_rebuild_instance": "InstanceEvacuateNotSupported InvalidSharedStorage "
    "InstanceEvacuateNotSupportedTargetState",
    # A plan asks the scheduler for another host, which is up, has room, and is in the same cell.
    "API._validate_host_for_cold_migrate": "CannotMigrateToSameHost ComputeHostNotFound",
    "LiveMigrationTask._check_host_is_up": "ComputeServiceUnavailable",
    "LiveMigrationTask._check_destination_is_not_source": "UnableToMigrateToSelf",
    "LiveMigrationTask._check_destination_has_enough_memory": "MigrationPreCheckError",
    "LiveMigrationTask._check_requested_destination": "MigrationPreCheckError",
    "LiveMigrationTask._get_source_cell_mapping": "MigrationPreCheckError",
    "LiveMigrationTask._get_destination_cell_mapping": "MigrationPreCheckError",
    "LiveMigrationTask._check_not_over_max_retries": "MaxRetriesExceeded",
    "MigrationTask._reschedule": "MaxRetriesExceeded",
    "ComputeTaskManager._cold_migrate": "NoValidHost",
    "ComputeManager._prep_resize": "MigrationError InstanceFaultRollback BuildAbortException",
    "ComputeManager._validate_instance_group_policy": "GroupAffinityViolation " * 2,
    "ComputeManager._live_migration_claim": "MigrationPreCheckError",
    "MoveClaim._test_numa_topology": "reason",
    # These pass on another's refusal, or a service that does not answer.
    "LiveMigrationTask._find_destination": "MigrationSchedulerRPCError",
    "LiveMigrationTask._call_livem_checks_on_host": "MigrationPreCheckError",
    "ComputeManager.check_can_live_migrate_destination": "MigrationPreCheckError " * 2,
    # Only the hosts or Neutron know. docs/reference/what-can-move.rst lists these.
    "LiveMigrationTask._bind_ports_on_destination": "MigrationPreCheckError",
    "LibvirtDriver.check_can_live_migrate_source": "InvalidLocalStorage InvalidSharedStorage "
    "MigrationPreCheckError",
    "LibvirtDriver._assert_dest_node_has_enough_disk": "MigrationPreCheckError",
    "LibvirtDriver._add_vtpm_secret_to_live_migrate_data": "VTPMSecretNotFound",
    "LibvirtDriver.check_source_migrate_data_at_dest": "MigrationPreCheckError " * 2,
    "LibvirtDriver.migrate_disk_and_power_off": "InstanceFaultRollback " * 3,
    "ComputeManager._check_instance_exists": "InstanceExists",
    "ComputeManager._check_trusted_certs": "BuildAbortException",
}


def refusals(nova):
    """By method, its guarding decorators and what it raises, each as often as it is written."""
    found = {}
    for (path, class_name), starts in _STARTS.items():
        module = ast.parse((nova / path).read_text())
        (body,) = (each.body for each in module.body if getattr(each, "name", "") == class_name)
        methods = {each.name: each for each in body if isinstance(each, ast.FunctionDef)}
        waiting, seen = starts.split(), set(_NOT_FOLLOWED)
        assert waiting[0] in methods, f"{path} has been rearranged"
        while waiting:
            if (name := waiting.pop()) in seen or name not in methods:
                continue
            seen.add(name)
            nodes = list(ast.walk(methods[name]))
            waiting += [each.attr for each in nodes if _is_of_self(each)]
            decorators = methods[name].decorator_list if class_name == "API" else ()
            guards = [f"@{_name(each)}" for each in decorators if _name(each) not in _PLAIN]
            raised = [each.exc for each in nodes if isinstance(each, ast.Raise) and each.exc]
            names = guards + [_name(each) for each in raised if not isinstance(each, ast.Name)]
            # A claim refuses by returning the reason.
            if class_name == "MoveClaim":
                names.append("reason")
            if names:
                found[f"{class_name}.{name}"] = Counter(names)
    return found


def _is_of_self(node):
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self"


def _name(node):
    return ast.unparse(node.func if isinstance(node, ast.Call) else node).rpartition(".")[2]
