"""Options of the history of decisions, of what is stored of a request, and of the shadow."""

from oslo_config import cfg

from scheduler_worker.conf.kinds import number

DEFAULT_MAX_SIZE_MB = 3072

OPTIONS: dict[str, list[cfg.Opt]] = {
    "history": [
        number("keep_days", 14, "Days for which a decision is kept. 0: no history.", minimum=0),
        cfg.IntOpt(
            "max_decisions",
            default=1_000_000,
            min=0,
            max=2**53,
            help="The most decisions to keep. 0: no history.",
        ),
        cfg.IntOpt(
            "max_size_mb",
            default=DEFAULT_MAX_SIZE_MB,
            min=32,
            max=2**32,
            help="The most space that the history takes, in MiB. Decisions get half of it, and the "
            "rest is the database's working room. On SQLite it takes less if the disk is short.",
        ),
    ],
    "scheduler": [
        cfg.ListOpt(
            "stored_keys",
            default=[],
            help="More hints, metadata keys and image properties to keep in the history, in holds "
            "and in `host export`. List those that a plug-in reads without naming them, as one "
            "that was written for Nova does.",
        ),
        cfg.BoolOpt(
            "shadow",
            default=False,
            help="Decide on a copy of each call to the topic, and compare with Nova's choice. The "
            "worker takes no call, and neither it nor the bridge writes to Nova or Placement.",
        ),
    ],
}


def shadow_topic(conf: cfg.ConfigOpts) -> str:
    return f"{conf.scheduler.topic}-shadow"


def own_topic(conf: cfg.ConfigOpts) -> str:
    """Returns the topic on which a worker with these options takes calls."""
    return shadow_topic(conf) if conf.scheduler.shadow else str(conf.scheduler.topic)
