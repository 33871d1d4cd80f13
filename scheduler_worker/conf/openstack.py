"""Options for running inside a Nova cloud.

keystoneauth adds the rest of `[placement]` and `[neutron]` when a connection is made.
"""

from oslo_config import cfg

from scheduler_worker.conf.kinds import formerly, number


def _auth_type(purpose: str) -> cfg.Opt:
    return cfg.StrOpt(
        "auth_type",
        deprecated_name="auth_plugin",
        help=f"The keystoneauth plug-in with which to {purpose}. The section takes all the other "
        "options that it has in nova.conf.",
    )


OPTIONS: dict[str, list[cfg.Opt]] = {
    "placement": [_auth_type("reach Placement")],
    "neutron": [_auth_type("ask Neutron about ports and routed networks")],
    "notifications": [
        cfg.StrOpt(
            "notification_format",
            default="unversioned",
            choices=["unversioned", "versioned", "both"],
            deprecated_opts=formerly("notification_format"),
            help="Which of Nova's formats to send, if `[oslo_messaging_notifications] driver` "
            "is set.",
        ),
        cfg.ListOpt(
            "versioned_notifications_topics",
            default=["versioned_notifications"],
            help="The topics of versioned notifications.",
        ),
    ],
    "nova_bridge": [
        number("poll_interval", 1, "Seconds between looks for changes in a cell.", minimum=0.05),
        number(
            "cell_timeout",
            15,
            "Seconds without an answer from a cell's database until its hosts take no instances.",
            minimum=1,
        ),
        number(
            "audit_interval",
            3600,
            "Seconds between readings of every node, which catch changes that left no trace.",
            minimum=1,
        ),
    ],
}


def claims_in_placement(conf: cfg.ConfigOpts) -> bool:
    chosen = conf.ledger.claim_in_placement
    return bool(conf.placement.auth_type if chosen is None else chosen)
