"""Options that keep room for the instances of a host, or a rack, that fails."""

from oslo_config import cfg

OPTIONS: dict[str, list[cfg.Opt]] = {
    "failover": [
        cfg.StrOpt(
            "scope",
            help="What may fail: `host`, or a key of labels or aggregate metadata, such as `rack`. "
            "Room is then kept to build the instances of any one such domain again elsewhere. A "
            "host that lacks the key is a domain by itself. If this is unset, no room is kept.",
        ),
        cfg.BoolOpt(
            "enforce",
            default=True,
            help="Whether to refuse an instance, a larger size or a hold that would take that "
            "room. If false, placement is as without `scope`, and only the metrics tell.",
        ),
    ],
}
