"""Options of scheduler-agent. Those that nova-compute also has keep Nova's names."""

from oslo_config import cfg

from scheduler_worker.conf.kinds import number

_KEPT_BACK = "that an agent keeps back for its host."

OPTIONS: dict[str, list[cfg.Opt]] = {
    "DEFAULT": [
        cfg.StrOpt("my_ip", help="The address that an agent reports as its host's."),
        cfg.StrOpt(
            "instances_path",
            default="/var/lib/libvirt/images",
            help="An agent reports the file system that holds, or would hold, this directory.",
        ),
        *(
            cfg.IntOpt(name, default=kept, min=0, help=f"{what} {_KEPT_BACK}")
            for name, kept, what in (
                ("reserved_host_cpus", 0, "Shared CPUs"),
                ("reserved_host_memory_mb", 512, "Memory"),
                ("reserved_host_disk_mb", 0, "Disk space"),
            )
        ),
        cfg.MultiStrOpt(
            "reserved_huge_pages",
            default=[],
            help="Pages that an agent keeps back, as `node:0,size:2048,count:64`. The size is in "
            "KiB unless it has a unit, as in `1GB`. May be repeated.",
        ),
    ],
    "compute": [
        cfg.StrOpt(
            "cpu_shared_set",
            help="The CPUs that unpinned guests share, as `0-7,^2`. With neither set given, all.",
        ),
        cfg.StrOpt("cpu_dedicated_set", help="The CPUs to which guests may be pinned."),
    ],
    "libvirt": [
        cfg.StrOpt(
            "connection_uri",
            default="qemu:///system",
            help="The hypervisor whose domains an agent counts.",
        ),
    ],
    "agent": [
        cfg.BoolOpt(
            "use_libvirt",
            help="Count libvirt's domains. Unset, they are counted if libvirt-python is installed. "
            "Without that, an agent refuses a host that has libvirt, unless this is false.",
        ),
        cfg.ListOpt("traits", default=[], help="Traits to report besides those of the CPU."),
        cfg.DictOpt(
            "labels",
            default={},
            help="`key:value` pairs that are read as aggregate metadata is, as in "
            "`rack:r7,availability_zone:east`.",
        ),
        cfg.StrOpt(
            "disabled_reason",
            help="If set, the host is reported as disabled for this reason, and takes no more "
            "instances.",
        ),
        number("poll_interval", 5, "Seconds between looks for a change.", minimum=0.05),
        number(
            "report_interval",
            60,
            "Seconds between reports when nothing changes. Keep it well under the workers' "
            "`[host_cache] stale_after`.",
            minimum=0.05,
        ),
    ],
}
