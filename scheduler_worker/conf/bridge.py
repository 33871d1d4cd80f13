"""Options of the Nova bridge. Those that Nova has too keep its names and defaults.

oslo.cache adds `[cache]` if the service group driver is `mc`.
"""

from oslo_config import cfg

from scheduler_worker.conf.kinds import formerly, number
from scheduler_worker.conf.worker import DEFAULT_RATIOS


def _database(purpose: str, *old_names: str) -> list[cfg.Opt]:
    return [
        cfg.StrOpt(
            "connection",
            secret=True,
            deprecated_opts=formerly(*old_names),
            help=f"SQLAlchemy URL of {purpose} Only the bridge opens it.",
        ),
        cfg.StrOpt(
            "connection_parameters",
            default="",
            secret=True,
            help="More parameters for the URL, as `name=value&name=value`.",
        ),
        cfg.IntOpt(
            "connection_recycle_time",
            default=3600,
            help="Seconds after which a connection is replaced.",
        ),
        cfg.IntOpt(
            "mysql_wsrep_sync_wait",
            help="Galera's `wsrep_sync_wait` for each connection. Unset, the server's holds.",
        ),
    ]


OPTIONS: dict[str, list[cfg.Opt]] = {
    "DEFAULT": [
        cfg.StrOpt(
            "servicegroup_driver",
            default="db",
            choices=["db", "mc"],
            help="Where Nova's services leave their heartbeats: in their database, or in the "
            "memcached of `[cache]`.",
        ),
        cfg.IntOpt(
            "report_interval",
            default=10,
            help="Seconds between heartbeats of the nova-scheduler service record, which the "
            "bridge keeps. 0: it keeps none.",
        ),
        cfg.IntOpt(
            "service_down_time",
            default=60,
            help="Seconds without a heartbeat until the bridge takes one of Nova's services for "
            "down.",
        ),
        *(
            number(
                f"initial_{resource}_allocation_ratio",
                ratio,
                "What the bridge reports for a compute node whose record has no ratio, unless "
                f"`{resource}_allocation_ratio` is set.",
                minimum=0,
            )
            for resource, ratio in DEFAULT_RATIOS.items()
        ),
    ],
    "api_database": _database("Nova's API database, which lists the cells."),
    "database": _database(
        "the database that has nova-scheduler's service record. It also fills in templated cell "
        "URLs, and the section's other options hold for every cell.",
        "sql_connection",
    ),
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
