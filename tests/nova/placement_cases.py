"""Random settings, fleets and requests that give each of Nova's plug-ins something to decide.

They stay clear of the inputs on docs/reference/differences-from-nova.rst.
"""

import json
import uuid

from nova.scheduler import filters

from tests.nova.hardware_cases import Guest, random_hardware

HARDWARE_FILTERS = ["NUMATopologyFilter", "PciPassthroughFilter"]
GROUP_FILTERS = ["ServerGroupAntiAffinityFilter", "ServerGroupAffinityFilter"]
OTHER_FILTERS = sorted(
    {each.__name__ for each in filters.all_filters()} - {*HARDWARE_FILTERS, *GROUP_FILTERS}
)
MULTIPLIERS = [
    f"{name}_weight_multiplier"
    for name in (
        *("ram", "cpu", "disk", "io_ops", "num_instances", "hypervisor_version", "image_props"),
        *("build_failure", "cross_cell_move", "pci", "soft_affinity", "soft_anti_affinity"),
    )
]
POLICIES = ("affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity")

HOSTS = [f"host{number}" for number in range(9)]
CELLS = [str(uuid.UUID(int=number)) for number in (1, 2)]
IMAGES = [str(uuid.UUID(int=number)) for number in (11, 12, 13)]
PROJECTS = ("red", "green", "blue")
FLAVOR_NAMES = ("small", "medium", "large")
METRICS = ("cpu.frequency", "cpu.idle.time", "cpu.user.time")
TRIPLES = (
    ["x86_64", "kvm", "hvm"],
    ["x86_64", "qemu", "hvm"],
    ["i686", "kvm", "hvm"],
    ["aarch64", "kvm", "hvm"],
    ["x86_64", "lxc", "exe"],
)
DESCRIPTIVE_PROPERTIES = {
    "os_distro": ("ubuntu", "windows", "rhel"),
    "os_type": ("linux", "windows"),
    "hw_machine_type": ("q35", "pc"),
    "hw_vif_multiqueue_enabled": ("True", "False"),
}
DEMANDING_PROPERTIES = {
    "hw_architecture": ("x86_64", "amd64", "i386", "aarch64"),
    "img_hv_type": ("kvm", "QEMU", "lxc"),
    "hw_vm_mode": ("hvm", "hv", "exe"),
    "img_hv_requested_version": (">=6.2", ">4, <8.2", "!=8.2.0", "==6.2"),
}
METADATA = {
    "ssd": ("true", "True", "false", "true, false"),
    "tier": ("1", "2", "3,4"),
    "gpu:model": ("t4", "a100, t4"),
    "filter_tenant_id": ("red", "red, green", ""),
    "filter_tenant_id_2": ("blue",),
    "instance_type": ("small", "small, large", "medium,large"),
    "os_distro": ("windows", "ubuntu, rhel"),
    "os_type": ("linux",),
    "hw_vif_multiqueue_enabled": ("True", "true"),
    "max_io_ops_per_host": ("2", "5", "0", "many", "2.5"),
    "max_instances_per_host": ("2", "6", " 4 ", "3,4"),
    **dict.fromkeys([*MULTIPLIERS, "metrics_weight_multiplier"], ("-2", "0", "0.5", "3", "high")),
}
AGGREGATE_SPECS = {
    "ssd": ("true", "<or> True <or> false", "s!= true", "<in> ru", "s==", ""),
    "aggregate_instance_extra_specs:tier": ("2", "= 2", "== 4", "!= 1", "<= 2.5", ">=2", "s< 3"),
    "aggregate_instance_extra_specs:gpu:model": ("t4", "<all-in> a 100", "s>= b", "<all-in>"),
}
CAPABILITY_SPECS = {
    "free_ram_mb": (">= 30000", "<= 60000", "<in> 6"),
    "num_instances": ("<= 2", "0", "!= 1"),
    "hypervisor_type": ("QEMU", "<or> LXC <or> Xen", "qemu"),
    "cpu_allocation_ratio": ("4.0", "4", "== 4"),
    "generation": ("= 2", "1", "s> 1"),
    "capabilities:generation": (">= 2", "3"),
    "capabilities:stats:generation": ("<or> 1 <or> 3",),
    "capabilities:stats:firmware:vendor": ("acme",),
    "capabilities:vcpus_total": (">= 32", "16"),
    "capabilities:disk_mb_used": ("<= 100000",),
    "capabilities:hypervisor_version": (">= 6002000",),
    "capabilities:hypervisor_hostname": ("s<= host4", "<in> 1"),
    "capabilities:supported_instances": ("<in> aarch64",),
    "capabilities:cpu_info:vendor": ("Intel", "s!= Intel"),
    "capabilities:cpu_info:features": ("<all-in> aes avx", "<in> sse"),
    "capabilities:cpu_info:topology:sockets": ("2", ">= 2"),
    "capabilities:cpu_info:vendor:name": ("Intel",),
    "capabilities:nothing": ("1",),
    "hw:maxphysaddr_bits": ("42", "48"),
    "quota:cpu_shares": ("1024",),
}
QUERY_VARIABLES = {
    "$free_ram_mb": (20000, 50000, 90000.5),
    "$free_disk_mb": (200 * 1024, 600 * 1024),
    "$vcpus_used": (0, 8, 20),
    "$num_instances": (0, 1, 3),
    "$num_io_ops": (0, 1, 2),
    "$hypervisor_version": (6002000, 8002000),
    "$ram_allocation_ratio": (1, 1.5),
    "$host": HOSTS,
    "$hypervisor_type": ("QEMU", "LXC"),
    "$stats.io_workload": ("0", "2"),
    "$service.disabled": (True, False),
}


def some(rng, choices, chance):
    """Each key with that chance, and one of its values."""
    return {key: rng.choice(values) for key, values in choices.items() if rng.random() < chance}


def random_uuid(rng):
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def random_config(rng, with_hardware):
    enabled = GROUP_FILTERS + rng.sample(OTHER_FILTERS, 2 if with_hardware else rng.randint(3, 7))
    enabled += HARDWARE_FILTERS * with_hardware
    rng.shuffle(enabled)
    options = {
        "enabled_filters": ",".join(enabled),
        "max_io_ops_per_host": rng.choice([3, 8]),
        "max_instances_per_host": rng.choice([4, 8, 50]),
        "isolated_hosts": ",".join(rng.sample(HOSTS, 3)),
        "isolated_images": ",".join(rng.sample(IMAGES, rng.randrange(2))),
        "restrict_isolated_hosts_to_isolated_images": rng.random() < 0.7,
        "image_props_weight_setting": rng.choice(["", "os_distro=3,os_type=-0.5"]),
        **some(rng, dict.fromkeys(MULTIPLIERS[:-3], (-1.5, 0, 0.25, 2)), 0.5),
        **some(rng, dict.fromkeys(MULTIPLIERS[-3:], (0, 0.25, 2)), 0.5),
        **some(rng, {"image_properties_default_architecture": ("x86_64", "aarch64")}, 0.3),
    }
    if rng.random() < 0.3:
        options["aggregate_image_properties_isolation_namespace"] = "os"
        options["aggregate_image_properties_isolation_separator"] = rng.choice("._")
    ratios = some(rng, dict.fromkeys(METRICS, (1, -0.5, 0)), 0.5)
    return {
        "filter_scheduler": options,
        "metrics": {
            "weight_setting": ",".join(f"{name}={ratio}" for name, ratio in ratios.items()),
            "weight_multiplier": rng.choice([1, -2, 0]),
            "required": False,
            "weight_of_unavailable": rng.choice([-10000, 7]),
        },
        "compute": {"packing_host_numa_cells_allocation_strategy": rng.random() < 0.5},
        "workarounds": {"disable_fallback_pcpu_query": True},
    }


def random_facts(rng, host, node):
    """The part of a report that usage leaves alone."""
    cpu_info = {
        "vendor": ("Intel", "AMD"),
        "features": (["aes", "avx", "sse"], ["sse"], ["aes"]),
        "topology": ({"sockets": 1}, {"sockets": 2}),
        "maxphysaddr": ({"bits": 40}, {"bits": 46}, {"bits": 52}),
    }
    return {
        "host": host,
        "hypervisor_hostname": node,
        "uuid": random_uuid(rng),
        "cell_uuid": rng.choice(CELLS),
        "host_ip": rng.choice(["192.0.2.{}", "198.51.100.{}", "2001:db8::{}"]).format(
            rng.randrange(1, 255)
        ),
        "hypervisor_type": rng.choice(["QEMU", "QEMU", "LXC"]),
        "hypervisor_version": rng.choice([0, 4002001, 6002000, 8002000]),
        "supported_instances": rng.sample(TRIPLES, rng.choice([0, 2, 3, 5])),
        "cpu_info": some(rng, cpu_info, 0.85),
        "traits": ["HW_CPU_HYPERTHREADING"] * (rng.random() < 0.6),
        "inventories": {"PCPU": {"total": rng.choice([8, 64, 64])}},
        "vcpus": rng.choice([16, 32, 64]),
        "memory_mb": rng.choice([32768, 65536, 131072]),
        "local_gb": rng.choice([400, 1000]),
        "cpu_allocation_ratio": rng.choice([1.0, 4.0, 4.0, 16.0]),
        "ram_allocation_ratio": rng.choice([1.0, 1.5]),
        "disk_allocation_ratio": rng.choice([1.0, 2.0]),
    }


def random_usage(rng, facts, with_hardware):
    instances = [
        {"uuid": random_uuid(rng), "image_properties": some(rng, DESCRIPTIVE_PROPERTIES, 0.5)}
        for _ in range(rng.randrange(5))
    ]
    stats = {
        "num_instances": str(len(instances)),
        "io_workload": rng.choice("00124"),
        "failed_builds": rng.choice("00000012"),
        **some(rng, {"generation": "123", "firmware": ('{"vendor": "acme"}', "plain")}, 0.6),
    }
    load = rng.choice([0, 0.3, 0.6, 1.2])
    return {
        "enabled": rng.random() < 0.9,
        "vcpus_used": int(facts["vcpus"] * load * rng.random()),
        "memory_mb_used": int(facts["memory_mb"] * load * rng.random()),
        "local_gb_used": int(facts["local_gb"] * load * rng.random()),
        "disk_available_least": rng.choice([None, rng.randrange(facts["local_gb"])]),
        "instances": instances,
        "stats": stats,
        "metrics": some(rng, dict.fromkeys(METRICS, range(3000)), 0.85),
        **(random_hardware(rng) if with_hardware else {}),
    }


def random_aggregate(rng, number):
    return {
        "id": number,
        "name": f"aggregate{number}",
        "uuid": str(uuid.UUID(int=100 + number)),
        "hosts": rng.sample(HOSTS, rng.randint(1, 5)),
        "metadata": some(rng, METADATA, 0.3),
    }


def plain_guest(rng):
    return Guest(vcpus=rng.choice([1, 2, 4, 24]), memory_mb=rng.choice([512, 2048, 8192]))


def random_flavor(rng, guest):
    specs = some(rng, CAPABILITY_SPECS, 0.04) | some(rng, AGGREGATE_SPECS, 0.2)
    return {
        "name": rng.choice(FLAVOR_NAMES),
        "vcpus": guest.vcpus,
        "memory_mb": guest.memory_mb,
        "root_gb": rng.choice([0, 10, 40]),
        "ephemeral_gb": rng.choice([0, 0, 20]),
        "swap": rng.choice([0, 0, 512]),
        "extra_specs": specs | guest.extra_specs,
    }


def random_image(rng, guest):
    properties = some(rng, DESCRIPTIVE_PROPERTIES, 0.5) | some(rng, DEMANDING_PROPERTIES, 0.3)
    return properties | guest.image_properties


def random_hints(rng, instance_uuids):
    hints = {}
    for name in ("same_host", "different_host"):
        if rng.random() < 0.3:
            hints[name] = rng.choices([*instance_uuids, random_uuid(rng)], k=rng.randint(1, 4))
    if rng.random() < 0.4:
        address, prefixes = rng.choice(
            [("192.0.2.77", ("/25", "/4", "/255.255.255.128")), ("2001:db8::1", ("/64", "/120"))]
        )
        hints["build_near_host_ip"] = [address]
        hints |= some(rng, {"cidr": [[prefix] for prefix in prefixes]}, 0.6)
    if rng.random() < 0.6:
        query = _random_query(rng)
        query = ["not", query, _random_query(rng)] if rng.random() < 0.2 else query
        hints["query"] = [json.dumps(query)]
    return hints


def _random_query(rng, depth=0):
    if depth < 2 and rng.random() < 0.4:
        parts = [_random_query(rng, depth + 1) for _ in range(rng.randrange(4))]
        return [rng.choice(["and", "or"]), *parts]
    variable = rng.choice(sorted(QUERY_VARIABLES))
    terms = [variable, *rng.choices(QUERY_VARIABLES[variable], k=rng.choice([0, 1, 1, 1, 1, 3]))]
    if rng.random() < 0.2:
        rng.shuffle(terms)
    return [rng.choice(["=", "<", ">", "<=", ">=", "in"]), *terms]
