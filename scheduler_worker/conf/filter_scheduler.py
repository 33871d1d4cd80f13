"""Options of the filters and weighers, under Nova's names."""

from typing import Any

from oslo_config import cfg, types

from scheduler_worker.conf.kinds import FiniteFloat, formerly, number

DEFAULT_FILTERS = [
    "ComputeFilter",
    "ComputeCapabilitiesFilter",
    "ImagePropertiesFilter",
    "ServerGroupAntiAffinityFilter",
    "ServerGroupAffinityFilter",
]


class _Weighted(types.String):
    """An option type that reads `name=number` as a pair."""

    def __call__(self, value: Any) -> Any:
        name, equals, weight = value.partition("=")
        if not (name.strip() and equals and weight.strip()):
            raise ValueError(f"{value!r} is not of the form name=number")
        return name.strip(), FiniteFloat()(weight)


def _multiplier(name: str, default: float, prefers: str, **details: Any) -> cfg.Opt:
    return number(
        f"{name}_weight_multiplier",
        default,
        f"How strongly to prefer {prefers}. Aggregate metadata of this name overrides it.",
        **details,
    )


_SELECTION = [
    cfg.ListOpt(
        "enabled_filters",
        default=DEFAULT_FILTERS,
        deprecated_opts=formerly("scheduler_default_filters", "default_host_filters"),
        help="The filters that a host must pass, in order.",
    ),
    cfg.MultiStrOpt(
        "available_filters",
        default=["nova.scheduler.filters.all_filters"],
        deprecated_opts=formerly("scheduler_available_filters"),
        help="The dotted path of a filter class that has no entry point, or of a function that "
        "returns such classes. May be repeated. Built-in filters are always available.",
    ),
    cfg.ListOpt(
        "weight_classes",
        default=["nova.scheduler.weights.all_weighers"],
        deprecated_opts=formerly("scheduler_weight_classes"),
        help="The weighers, by name or dotted path. `all_weighers` stands for the standard set.",
    ),
    cfg.IntOpt(
        "host_subset_size",
        default=1,
        min=1,
        deprecated_opts=formerly("scheduler_host_subset_size"),
        help="Choose at random among this many of the best hosts.",
    ),
    cfg.BoolOpt(
        "shuffle_best_same_weighed_hosts",
        default=False,
        help="Break a tie for first place at random, not by name.",
    ),
    cfg.BoolOpt(
        "track_instance_changes",
        default=True,
        help="Read Nova's instance fanouts, for nodes whose reports list no instances.",
    ),
    cfg.BoolOpt(
        "pci_in_placement",
        default=False,
        help="Whether Nova tracks PCI devices in Placement. Set it as on the API and conductor.",
    ),
]

_FILTERS = [
    cfg.IntOpt(
        "max_io_ops_per_host",
        default=8,
        min=0,
        deprecated_opts=formerly("max_io_ops_per_host"),
        help="IoOpsFilter refuses a host with this many builds, moves or snapshots under way.",
    ),
    cfg.IntOpt(
        "max_instances_per_host",
        default=50,
        min=1,
        deprecated_opts=formerly("max_instances_per_host"),
        help="NumInstancesFilter refuses a host with this many instances.",
    ),
    cfg.StrOpt(
        "image_properties_default_architecture",
        help="The architecture that ImagePropertiesFilter assumes of an image that names none.",
    ),
    cfg.ListOpt("isolated_images", default=[], help="Image ids that only `isolated_hosts` run."),
    cfg.ListOpt("isolated_hosts", default=[], help="The hosts that run `isolated_images`."),
    cfg.BoolOpt(
        "restrict_isolated_hosts_to_isolated_images",
        default=True,
        help="Keep every other image off `isolated_hosts`.",
    ),
    cfg.StrOpt(
        "aggregate_image_properties_isolation_namespace",
        help="AggregateImagePropertiesIsolation reads only metadata keys with this prefix.",
    ),
    cfg.StrOpt(
        "aggregate_image_properties_isolation_separator",
        default=".",
        help="What follows that prefix in a key.",
    ),
    cfg.StrOpt(
        "aggregate_affinity_metadata_key",
        help="The aggregate group policies see only aggregates that have this metadata key. "
        "Unset, they see all.",
    ),
]

_WEIGHERS = [
    _multiplier("ram", 1.0, "free RAM", deprecated_opts=formerly("ram_weight_multiplier")),
    _multiplier("cpu", 1.0, "free vCPUs"),
    _multiplier("disk", 1.0, "free disk"),
    _multiplier("io_ops", -1.0, "hosts busy with I/O"),
    _multiplier("measured_load", 5.0, "idle CPUs, if MeasuredLoadWeigher is enabled"),
    _multiplier("num_instances", 0.0, "hosts with many instances"),
    _multiplier("hypervisor_version", 1.0, "newer hypervisors"),
    _multiplier("pci", 1.0, "hosts with few free PCI devices", minimum=0),
    _multiplier("build_failure", 1000000.0, "hosts with no failed builds"),
    _multiplier("cross_cell_move", 1000000.0, "the cell that an instance is moving from"),
    _multiplier("image_props", 0.0, "hosts whose instances share the image's properties"),
    _multiplier("fragmentation", 1.0, "hosts where the instance costs the least room"),
    _multiplier("soft_affinity", 1.0, "hosts with members of the group", minimum=0),
    _multiplier("soft_anti_affinity", 1.0, "hosts without members of the group", minimum=0),
    _multiplier("aggregate_soft_affinity", 1.0, "aggregates with members of the group"),
    _multiplier("aggregate_soft_anti_affinity", 1.0, "aggregates without members of the group"),
    cfg.ListOpt(
        "image_props_weight_setting",
        item_type=_Weighted(),
        default=[],
        help="`property=weight` pairs for ImagePropertiesWeigher. Empty, every property counts 1.",
    ),
    cfg.BoolOpt(
        "weigh_by_fraction_free",
        default=False,
        help="Weigh RAM, CPU and disk by the share that is free, so that large hosts do not "
        "take all the work first.",
    ),
    number(
        "build_failure_expiry",
        0,
        "Seconds after a host's last failed build until its penalty ends. 0: only a successful "
        "build ends it.",
        minimum=0,
    ),
]

OPTIONS: dict[str, list[cfg.Opt]] = {
    "filter_scheduler": [*_SELECTION, *_FILTERS, *_WEIGHERS],
    "metrics": [
        cfg.ListOpt(
            "weight_setting",
            item_type=_Weighted(),
            default=[],
            help="`metric=ratio` pairs. MetricsWeigher adds them up; MetricsFilter requires them.",
        ),
        number(
            "weight_multiplier",
            1.0,
            "How strongly to prefer a high sum. Aggregate metadata `metrics_weight_multiplier` "
            "overrides it.",
        ),
        cfg.BoolOpt(
            "required",
            default=True,
            help="Fail a request if a host to be weighed lacks one of the metrics.",
        ),
        number(
            "weight_of_unavailable",
            -10000.0,
            "The sum of a host that lacks a metric, if `required` is off.",
        ),
    ],
}
