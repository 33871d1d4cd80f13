"""Runs the commands that work on a fleet file."""

import json

from tests.support.builders import running
from tests.support.manage import manage
from tests.support.processes import write_config


def host(name, *instances, rack=None, zone=None, **fields):
    labels = {"rack": rack or name} | ({"availability_zone": zone} if zone else {})
    return running(name, *instances, **{"labels": labels} | fields)


def manage_fleet(folder, hosts, *arguments, config=None):
    (folder / "fleet").write_text(json.dumps(hosts))
    conf = write_config(folder / "conf", config or {})
    return manage("--config-file", conf, *arguments, "--fleet", folder / "fleet")


def run_on_fleet(folder, hosts, *arguments, config=None, form="json"):
    """The exit status, and the JSON or else all that was printed."""
    result = manage_fleet(folder, hosts, *arguments, "-f", form, config=config)
    is_json = form == "json" and result.out
    return result.status, json.loads(result.out) if is_json else result.out + result.err


def moves(plan):
    return [(move["instance"], move["to"], move["wave"]) for move in plan["moves"]]
