"""Options that tell plans what the cloud lets an instance do."""

from oslo_config import cfg

OPTIONS: dict[str, list[cfg.Opt]] = {
    "DEFAULT": [
        cfg.IntOpt(
            "max_concurrent_live_migrations",
            default=1,
            min=0,
            help="As on the compute hosts. When it moves servers, scheduler-manage has a host send "
            "at most this many at a time, and receive as many. 0 means no limit.",
        ),
    ],
    "moves": [
        cfg.BoolOpt(
            "may_read_tenant_keys",
            default=False,
            help="Whether the key manager gives every project's secrets to the user who moves "
            "servers. Barbican's default policy does not. If true, plans move servers with "
            "encrypted volumes, and stopped ones with a vTPM. If that is wrong, they end in ERROR.",
        ),
    ],
    "libvirt": [
        cfg.StrOpt(
            "cpu_mode",
            help="As on the compute hosts. If it is `custom`, plans take it that every host can "
            "run each of `cpu_models`.",
        ),
        cfg.ListOpt(
            "cpu_models",
            default=[],
            deprecated_name="cpu_model",
            help="The CPU models that all compute hosts give to guests, if `cpu_mode` is `custom`.",
        ),
    ],
}
