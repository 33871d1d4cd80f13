"""Options for counting how many more instances of each flavor fit."""

from oslo_config import cfg

OPTIONS: dict[str, list[cfg.Opt]] = {
    "capacity": [
        cfg.StrOpt(
            "flavors_file",
            help="A list of flavors, as `openstack flavor list --long -f json` prints it. A worker "
            "that has `[prometheus] listen` then exports the room for each of them, and "
            "`scheduler-manage report` shows it. The file is read again for every count.",
        ),
    ],
}
