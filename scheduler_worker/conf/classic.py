"""Options that Nova had from 2011 to 2013 and that have no successor."""

from oslo_config import cfg

from scheduler_worker.conf.kinds import FiniteFloat, number

OPTIONS: dict[str, list[cfg.Opt]] = {
    "DEFAULT": [
        cfg.BoolOpt(
            "spread_first",
            default=False,
            help="Make `base_scheduler` group its reply by host. Each host gets as many "
            "instances as without it.",
        ),
        cfg.ListOpt(
            "least_cost_functions",
            help="Cost functions to use in place of the standard weighers, unless "
            "`[filter_scheduler] weight_classes` is set.",
        ),
        cfg.ListOpt(
            "least_cost_scheduler_cost_functions",
            help="The form that `least_cost_functions` had in 2011, in which every weight "
            "defaults to 1.",
        ),
        cfg.Opt(
            "compute_fill_first_cost_fn_weight",
            type=FiniteFloat(),
            help="The cost of free RAM: positive packs and negative spreads. Unset, it is -1, or "
            "1 in the form of 2011. Setting it turns the function on if no weighers or cost "
            "functions are named.",
        ),
        number("noop_cost_fn_weight", 1.0, "The weight of a cost that is the same on all hosts."),
    ],
}
