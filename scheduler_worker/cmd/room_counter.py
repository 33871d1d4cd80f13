"""The process in which a worker has the room for each flavor counted. See `worker/room.py`.

Its arguments name the worker's config files. It reads the parts of an export, one on each line, and
prints the room by flavor and zone as JSON. If it cannot, it says why on its last line of stderr.
"""

import logging
import sys

import msgspec

from scheduler_worker import conf as config
from scheduler_worker.cmd import garbage
from scheduler_worker.cmd.manage.flavors import read_flavors
from scheduler_worker.cmd.manage.inputs.fleets import read_export
from scheduler_worker.cmd.manage.stand_in import StandIn
from scheduler_worker.model.errors import ConfigError, SchedulerError


def main() -> None:
    # The worker reads stderr only once it has sent everything, so nothing may fill that pipe.
    logging.disable()
    conf = config.load(sys.argv[1:])
    if not conf.capacity.flavors_file:
        raise ConfigError("the config files no longer set it")
    flavors = read_flavors(conf.capacity.flavors_file)
    stand_in = StandIn.of(conf, read_export(map(msgspec.json.decode, sys.stdin.buffer)))
    zones = dict.fromkeys(
        (zone for node in stand_in.draft.cache.fleet.nodes for zone in node.zones), 0
    )
    room = {each["flavor"]: zones | each["zones"] for each in stand_in.room(flavors)}
    # A plug-in may have printed something too, so the answer gets a line of its own.
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(room))


if __name__ == "__main__":
    try:
        with garbage.collect_after(garbage.IN_A_COMMAND):
            main()
    except (ConfigError, SchedulerError) as error:
        sys.exit(str(error))
