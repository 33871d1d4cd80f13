"""Options of the scheduler service and of the pre-filters, under Nova's names."""

from oslo_config import cfg

from scheduler_worker.conf.kinds import formerly

_PREFILTERS = {
    "limit_tenants_to_placement_aggregate": "Keep a project on the aggregates whose "
    "`filter_tenant_id*` metadata names it.",
    "placement_aggregate_required_for_tenants": "With `limit_tenants_to_placement_aggregate`, "
    "refuse a project that no aggregate names.",
    "query_placement_for_image_type_support": "Require the trait for the image's disk format.",
    "enable_isolated_aggregate_filtering": "Keep requests off an aggregate with "
    "`trait:NAME=required` metadata unless they require that trait.",
    "image_metadata_prefilter": "Require the traits for the buses, device models and "
    "architecture that the image names.",
    "query_placement_for_routed_network_aggregates": "Ask Neutron which hosts can reach the "
    "segments of the requested networks.",
}

OPTIONS: dict[str, list[cfg.Opt]] = {
    "scheduler": [
        cfg.StrOpt(
            "topic",
            default="scheduler",
            deprecated_opts=formerly("scheduler_topic"),
            help="The topic on which calls and Nova's fanouts arrive.",
        ),
        cfg.StrOpt(
            "driver",
            default="filter_scheduler",
            deprecated_opts=formerly("scheduler_driver"),
            help="How hosts are chosen: `filter_scheduler`, `solver_scheduler` or "
            "`base_scheduler`. Their old class names work too.",
        ),
        cfg.IntOpt(
            "max_attempts",
            default=3,
            min=1,
            deprecated_opts=formerly("scheduler_max_attempts"),
            help="How many hosts a build may try: the first choice and its alternates.",
        ),
        cfg.IntOpt(
            "workers",
            min=0,
            help="Accepted so that a nova.conf loads. A worker is one process; to run several, "
            "use the systemd template unit.",
        ),
        cfg.BoolOpt(
            "keep_to_one_cpu",
            default=True,
            help="Keep the worker's threads together, on a CPU that it chooses anew every two "
            "seconds from those that it may use. This makes it faster under load.",
        ),
        cfg.BoolOpt(
            "query_placement_for_availability_zone",
            default=True,
            help="Behind Nova, take a node's zone from its aggregates in Placement. If false, as "
            "Yoga and 2023.1 allow, it comes from its host's aggregates in Nova, and a forced "
            "host may be in any zone.",
        ),
        cfg.IntOpt(
            "max_placement_results",
            default=1000,
            min=1,
            help="The most candidates to fetch for a request that only Placement can answer.",
        ),
        cfg.IntOpt(
            "discover_hosts_in_cells_interval",
            default=-1,
            min=-1,
            help="Seconds between the bridge's searches for hosts that are not yet mapped to a "
            "cell. -1: never.",
        ),
        *(cfg.BoolOpt(name, default=False, help=text) for name, text in _PREFILTERS.items()),
    ],
    "compute": [
        cfg.BoolOpt(
            "packing_host_numa_cells_allocation_strategy",
            default=False,
            help="Try a host's fullest NUMA cells first, not its emptiest. Set it as on the "
            "compute hosts.",
        ),
    ],
    "workarounds": [
        cfg.BoolOpt(
            "disable_fallback_pcpu_query",
            default=False,
            help="Do not charge pinned guests to VCPU on hosts that have no PCPU inventory.",
        ),
        cfg.BoolOpt(
            "skip_cpu_compare_on_dest",
            default=False,
            help="Let plans move an instance to a host whose CPU lacks features of its own host's.",
        ),
        cfg.BoolOpt(
            "skip_hypervisor_version_check_on_lm",
            default=False,
            help="Let plans move an instance to a host with an older hypervisor.",
        ),
    ],
    "pci": [
        cfg.MultiStrOpt(
            "alias",
            default=[],
            help="A PCI alias as JSON, in Nova's form. Read only for callers that name an alias "
            "in a flavor and send no PCI requests.",
        ),
    ],
}
