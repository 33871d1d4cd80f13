"""Options of measured load: where it comes from, when a host is hot, and how it is cooled."""

from oslo_config import cfg

from scheduler_worker.conf.kinds import number
from scheduler_worker.model.load import LONGEST_COOL_DOWN

# `rate` would spread a short series over the whole window, so that a host which Prometheus has just
# begun to scrape would seem to have had no idle time. `deriv` goes by the samples that there are.
# `max` keeps a host that is scraped twice from counting twice. The last two clauses leave out a
# host that is no longer scraped, and one whose counters all stand still.
_HOST_QUERY = (
    "sum by (instance) (1 - sum by (instance, cpu) (max by (instance, cpu, mode) "
    '(deriv(node_cpu_seconds_total{mode=~"idle|iowait"}[<window>s])))) '
    'and on (instance) time() - timestamp(node_cpu_seconds_total{mode="idle",cpu="0"}) '
    "< <window> / 2 "
    'unless on (instance) (node_cpu_seconds_total{mode="user",cpu="0"} and on (instance) '
    'max by (instance) (idelta(node_cpu_seconds_total{cpu="0"}[<window>s])) == 0)'
)
# An instance that has just left is still part of its host's average, so it is still asked for.
_INSTANCE_QUERY = (
    "max by (instance, instance_id, domain) "
    "(last_over_time(libvirt_domain_openstack_info[<window>s])) "
    "* on (instance, domain) group_left () max by (instance, domain) "
    "(deriv(libvirt_domain_info_cpu_time_seconds_total[<window>s]))"
)
_WINDOW = "`<window>` stands for `average_over`."

OPTIONS: dict[str, list[cfg.Opt]] = {
    "load": [
        number(
            "hot_percent",
            80,
            "A host is hot if more than this share of its vCPUs is busy.",
            minimum=10,
            maximum=100,
        ),
        number(
            "hot_for",
            300,
            "Seconds for which a host must have been hot before `plan relieve` acts.",
            minimum=0,
        ),
        number(
            "source_margin_percent",
            5,
            "`plan relieve` takes a hot host this many points below `hot_percent`, if that needs "
            "no more moves. With 0 it always moves the least RAM, and hosts are hot again sooner.",
            minimum=0,
            maximum=50,
        ),
        number(
            "target_margin_percent",
            4,
            "`plan relieve` keeps its targets at least this many points below `hot_percent`.",
            minimum=0,
            maximum=50,
        ),
        number(
            "cool_down",
            3600,
            "Seconds after any move for which `plan relieve` leaves an instance where it is.",
            minimum=0,
            maximum=LONGEST_COOL_DOWN,
        ),
        number(
            "new_instance_percent",
            50,
            "An instance that has not been measured yet is expected to keep this share of its "
            "vCPUs busy.",
            minimum=0,
            maximum=100,
        ),
        number("stale_after", 300, "Seconds until a host's load counts as unknown.", minimum=1),
        cfg.IntOpt(
            "average_over",
            default=300,
            min=1,
            max=3600,
            help="Seconds over which the bridge and the agent average load. It must span at least "
            "three scrapes of Prometheus. An instance is young for twice as long.",
        ),
        cfg.StrOpt(
            "prometheus_url",
            secret=True,
            help="Where the bridge reads load, as in `https://prometheus.example:9091`. If this is "
            "unset, it reads none. An agent measures its own host.",
        ),
        cfg.StrOpt("prometheus_username", help="The user, if Prometheus has basic authentication."),
        cfg.StrOpt("prometheus_password", secret=True, help="That user's password."),
        cfg.StrOpt(
            "prometheus_ca_file",
            help="The authority of Prometheus's certificate, if it is not a public one.",
        ),
        number("poll_interval", 60, "Seconds between two readings of Prometheus.", minimum=0.1),
        number("prometheus_timeout", 30, "Seconds to wait for one query.", minimum=0.1),
        cfg.StrOpt(
            "host_query",
            default=_HOST_QUERY,
            help="PromQL for each host's number of busy CPUs, with the host's name or address in "
            f"the label `instance`. The default suits node_exporter. {_WINDOW}",
        ),
        cfg.StrOpt(
            "instance_query",
            default=_INSTANCE_QUERY,
            help="PromQL for each server's number of busy CPUs, with its UUID in the label "
            "`instance_id` and, if possible, its host in `instance`. The default suits inovex's "
            f"prometheus-libvirt-exporter. {_WINDOW}",
        ),
    ],
}
