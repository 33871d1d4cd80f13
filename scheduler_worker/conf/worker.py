"""Options of the process, the host cache and the ledger."""

import os
import socket
from pathlib import Path

from oslo_config import cfg

from scheduler_worker.conf.kinds import number

DEFAULT_RATIOS = {"cpu": 4.0, "ram": 1.0, "disk": 1.0}


def _state_directory() -> str:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return str(Path(home, "scheduler-worker"))


OPTIONS: dict[str, list[cfg.Opt]] = {
    "DEFAULT": [
        cfg.StrOpt(
            "host",
            default=socket.gethostname(),
            sample_default="<host name>",
            help="This worker's RPC server name, or the host that an agent reports as.",
        ),
        cfg.StrOpt(
            "state_path",
            default=_state_directory(),
            sample_default="~/.local/state/scheduler-worker",
            help="The directory for the worker's own files, such as the SQLite ledger.",
        ),
        cfg.StrOpt(
            "default_availability_zone",
            default="nova",
            help="The zone of a host that no aggregate or label puts in one.",
        ),
        *(
            number(
                f"{resource}_allocation_ratio",
                ratio,
                f"Overcommit of {resource.upper() if resource != 'disk' else resource} on hosts "
                "whose reports give no ratio. 0 stands for the default.",
                minimum=0,
            )
            for resource, ratio in DEFAULT_RATIOS.items()
        ),
    ],
    "host_cache": [
        cfg.StrOpt(
            "report_topic",
            default="scheduler-reports",
            help="The fanout topic on which agents and bridges publish their reports.",
        ),
        cfg.ListOpt(
            "resync_topics",
            default=["scheduler-agent"],
            help="Where a worker asks for fresh reports. Add `compute` only for Nova 2013.1 hosts.",
        ),
        number("stale_after", 180, "Seconds without a report until a host is stale.", minimum=0.01),
        number(
            "forget_after",
            86400,
            "Seconds without a report until a host leaves the cache. Never before it is stale. "
            "Its instances stay in their groups and holds.",
            minimum=0,
        ),
        number(
            "warmup_time",
            10,
            "At start, the longest wait in seconds for reports before calls are taken. 0: none. "
            "A Nova bridge that has been heard is waited for in any case.",
            minimum=0,
        ),
    ],
    "ledger": [
        cfg.StrOpt(
            "connection",
            secret=True,
            help="SQLAlchemy URL of the ledger. Workers that share it share their claims. "
            "Unset, it is the SQLite file `ledger.sqlite` under `state_path`. "
            "scheduler-nova needs it set.",
        ),
        number(
            "claim_ttl",
            300,
            "Seconds for which a claim holds if no report confirms it. Behind Nova, it is "
            "renewed while the instance is being built or moved. Other callers must renew it, or "
            "keep this above the time from a selection to the first report of the instance.",
            minimum=0.01,
        ),
        number(
            "timeout",
            10,
            "Seconds that a call may wait for the ledger before it fails as unavailable.",
            minimum=0.1,
        ),
        cfg.BoolOpt(
            "claim_in_placement",
            help="Claim in Placement too, as a real Nova needs. Unset, it is on exactly when "
            "`[placement]` has `auth_type` or `auth_section`.",
        ),
    ],
    "prometheus": [
        cfg.StrOpt("listen", help="`host:port` on which to serve /metrics and /healthz."),
    ],
}


def ledger_url(conf: cfg.ConfigOpts) -> str:
    default_file = Path(conf.state_path, "ledger.sqlite").expanduser()
    return conf.ledger.connection or f"sqlite:///{default_file}"
