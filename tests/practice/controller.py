"""The files that an operator finds on the practice cloud's controller, under `root`."""

import shlex
import shutil

import yaml

from tests.support.processes import script, write_config


def write_operators_files(root, nova_conf, login, load_options):
    home = root / "home"
    (root / "etc/nova/nova.conf").symlink_to(nova_conf)
    (home / ".scheduler-worker").symlink_to(root / "etc/scheduler-worker")
    (home / "clouds.yaml").write_text(yaml.safe_dump({"clouds": {"practice": {"auth": login}}}))
    seconds = {"average_over": 5, "poll_interval": 1, "hot_for": 5}
    write_config(home / "load.conf", {"load": load_options | seconds})
    write_program(home / "patch-host", 'echo "Pretending to patch $1."')
    # It looks for its files in ~/.scheduler-worker before /etc/scheduler-worker.
    manage = f'HOME={quoted(home)} exec {quoted(script("scheduler-manage"))} "$@"'
    write_program(root / "bin/scheduler-manage", manage)
    write_program(root / "bin/openstack", f'exec {quoted(script("openstack"))} "$@"')
    variables = {"OS_CLOUD": "practice", "OS_CLIENT_CONFIG_FILE": home / "clouds.yaml"}
    settings = [f"{name}={quoted(value)}" for name, value in variables.items()]
    (root / "etc/default/scheduler-relieve").write_text("\n".join([*settings, ""]))
    lines = [
        # Variables of a real cloud must not lead a command there.
        "unset $(env | grep -o '^OS_[A-Z0-9_]*')",
        f"export CLOUD={quoted(root)} {' '.join(settings)}",
        'export PATH="$CLOUD/bin:$PATH"',
        'cd "$CLOUD/home"',
    ]
    (root / "env").write_text("\n".join([*lines, ""]))


def install_scheduler(root):
    """Leave the files as docs/install.rst does, with an empty ledger."""
    etc, state = root / "etc/scheduler-worker", root / "var/lib/scheduler-nova"
    for folder in etc, state:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    ledger = {"ledger": {"connection": f"sqlite:///{state}/ledger.sqlite"}}
    write_config(etc / "scheduler-nova.conf", ledger)
    (etc / "scheduler-worker.conf").symlink_to(root / "etc/nova/nova.conf")
    (etc / "scheduler-manage.conf").symlink_to("scheduler-nova.conf")


def quoted(value):
    return shlex.quote(str(value))


def write_program(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)
