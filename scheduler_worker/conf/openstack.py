"""Options for running inside a Nova cloud.

keystoneauth adds the rest of `[placement]` and `[neutron]` when a connection is made.
"""

from oslo_config import cfg

from scheduler_worker.conf.kinds import formerly, number


def _credentials(purpose: str) -> list[cfg.Opt]:
    return [
        cfg.StrOpt(
            "auth_type",
            deprecated_name="auth_plugin",
            help=f"The keystoneauth plug-in with which to {purpose}. The section takes all the "
            "other options that it has in nova.conf.",
        ),
        cfg.StrOpt(
            "auth_section", help="Another section to read `auth_type` and its options from."
        ),
    ]


OPTIONS: dict[str, list[cfg.Opt]] = {
    "placement": _credentials("reach Placement"),
    "neutron": _credentials("ask Neutron about ports and routed networks"),
    "nova_plugins": [
        cfg.StrOpt(
            "python",
            help="The interpreter whose Nova runs the filters and weighers that were written for "
            "Nova. It needs nothing of this project installed. Unset, it is the worker's own.",
        ),
        number(
            "timeout",
            3,
            "Where `python` is set, seconds until such a plug-in fails its request. Other requests "
            "wait meanwhile, so keep it well under `[ledger] timeout`.",
            minimum=0.01,
        ),
    ],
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
}


def has_credentials(conf: cfg.ConfigOpts, section: str) -> bool:
    return bool(conf[section].auth_type or conf[section].auth_section)


def claims_in_placement(conf: cfg.ConfigOpts) -> bool:
    """Tells whether to claim in Placement. By default, a worker does if it has credentials."""
    chosen = conf.ledger.claim_in_placement
    return has_credentials(conf, "placement") if chosen is None else bool(chosen)
