"""Options of the batch solver, under the names that nova-solver-scheduler gave them."""

from oslo_config import cfg

from scheduler_worker.conf.kinds import number

_MULTIPLIERS = {
    "ram": "RamCost. Positive spreads by free RAM, and negative stacks.",
    "vcpu": "VcpuCost. Positive spreads by free vCPUs, and negative stacks.",
    "io_ops": "IoOpsCost. Positive avoids hosts that are busy with I/O.",
    "metrics": "MetricsCost. Positive prefers a high sum of `[metrics] weight_setting`.",
    "affinity": "AffinityCost: the price of a host with no instance of `soft_same_host`.",
    "anti_affinity": "AntiAffinityCost: the price of a host with one of `soft_different_host`.",
    "tenant_rack_affinity": "TenantRackAffinityCost: the price of a rack new to the project.",
}

OPTIONS: dict[str, list[cfg.Opt]] = {
    "solver_scheduler": [
        cfg.StrOpt(
            "scheduler_host_solver",
            default="FastSolver",
            help="`FastSolver`, or `ExactSolver` (once `PulpSolver`) for the lowest total cost.",
        ),
        cfg.ListOpt(
            "scheduler_solver_constraints",
            default=["ActiveHostsConstraint"],
            help="The constraints, which take the place of `[filter_scheduler] enabled_filters`. "
            "Filters may be named too.",
        ),
        cfg.ListOpt(
            "scheduler_solver_costs",
            default=["RamCost"],
            help="The costs, which take the place of the weighers.",
        ),
        number(
            "pulp_solver_timeout_seconds",
            20,
            "Seconds after which ExactSolver gives way to FastSolver. Other calls wait for it, so "
            "it never gets more than half of `[ledger] timeout`.",
            minimum=0,
        ),
        *(
            number(f"{name}_cost_multiplier", 1.0, f"Multiplies {text}")
            for name, text in _MULTIPLIERS.items()
        ),
    ],
    "metrics": [
        number(
            "weight_multiplier_of_unavailable",
            -1.0,
            "Where MetricsCost puts a host that lacks a metric: 0 is at the lowest sum among the "
            "other hosts, and 1 at the highest.",
        ),
    ],
    "DEFAULT": [
        cfg.IntOpt(
            "max_racks_per_tenant",
            default=1,
            min=1,
            help="How many racks TenantRackConstraint lets a project spread over.",
        ),
    ],
}
