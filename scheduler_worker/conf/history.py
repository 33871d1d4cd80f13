"""Options of the history of decisions, and of the shadow."""

from oslo_config import cfg

from scheduler_worker.conf.kinds import number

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
    ],
    "scheduler": [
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
    """Where a worker with these options is called."""
    return shadow_topic(conf) if conf.scheduler.shadow else str(conf.scheduler.topic)
