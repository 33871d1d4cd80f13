"""Options of the spare pool and of placement rules."""

from oslo_config import cfg

OPTIONS: dict[str, list[cfg.Opt]] = {
    "dynamic_aggregates": [
        cfg.ListOpt(
            "flavor_types",
            default=["gv", "nv", "nd", "ns", "ss"],
            help="The host types. A flavor asks for type T with the extra spec "
            "`aggregate_instance_extra_specs:T=true`.",
        ),
        cfg.BoolOpt(
            "release_when_empty",
            default=True,
            help="Return a typed host to the spare pool when its last instance goes.",
        ),
        cfg.StrOpt(
            "host_types_file",
            help="A JSON object of `candidate_host_types` by host name, for spares whose reports "
            "give none.",
        ),
        cfg.StrOpt(
            "rules_file",
            help="A JSON list of the placement rules that instances may name in `valet_groups`.",
        ),
    ],
}
