"""What an operator might have written for nova-scheduler. Nothing here knows of the worker."""

import ctypes
import json
import logging
import os
import signal
import sys
import time

import nova.conf
from nova import exception
from nova.scheduler import filters, utils, weights
from oslo_config import cfg

CONF = nova.conf.CONF
CONF.register_opt(cfg.StrOpt("dump_path"), "site")


class DumpingFilter(filters.BaseHostFilter):
    """Passes every host, and writes down what it was shown."""

    def host_passes(self, host_state, spec_obj):
        cell = host_state.numa_topology.cells[0]
        seen = {
            "uuid": host_state.uuid,
            "free_ram_mb": host_state.free_ram_mb,
            "disabled": host_state.service["disabled"],
            "stats": host_state.stats,
            "vendor": json.loads(host_state.cpu_info)["vendor"],
            "instances": {uuid: each.project_id for uuid, each in host_state.instances.items()},
            "metrics": {metric.name: metric.value for metric in host_state.metrics},
            "free_pcpus": sorted(cell.free_pcpus),
            "pci": [(pool["dev_type"], pool["count"]) for pool in host_state.pci_stats.pools],
            "instance_uuid": spec_obj.instance_uuid,
            "memory_mb": spec_obj.memory_mb,
            "group_hosts": spec_obj.instance_group.hosts,
        }
        with open(CONF.site.dump_path, "a") as dump:
            print(json.dumps(seen), file=dump)
        return True


class LateNameWeigher(weights.BaseHostWeigher):
    def weight_multiplier(self, host_state):
        return utils.get_weight_multiplier(host_state, "late_name_multiplier", 2.0)

    def _weigh_object(self, host_state, weight_properties):
        return ord(host_state.host[0])


class MoodyFilter(filters.BaseHostFilter):
    """Does what the hint `mood` says, and passes hosts with the RAM that `free` names."""

    def host_passes(self, host_state, spec_obj):
        if mood := spec_obj.get_scheduler_hint("mood"):
            _MOODS[mood](spec_obj._context)
        return spec_obj.get_scheduler_hint("free") in (None, str(host_state.free_ram_mb))


def _refuse(context):
    raise exception.NoValidHost(reason=f"Not for {context.project_id}.")


_MOODS = {
    "raises": lambda context: 1 / 0,
    "refuses": _refuse,
    "exits": lambda context: sys.exit(0),
    "vanishes": lambda context: os._exit(0),
    "crashes": lambda context: os.kill(os.getpid(), signal.SIGKILL),
    "hangs": lambda context: ctypes.PyDLL(None).sleep(600),  # holding the interpreter's lock
    "dawdles": lambda context: time.sleep(0.2),
    "freezes": lambda context: os.kill(os.getpid(), signal.SIGSTOP),
    "chatters": lambda context: print("{", end="", flush=True),
    "logs": lambda context: logging.getLogger("site").warning("%s is here", context.auth_token[0]),
}


def everything():
    return [MoodyFilter, DumpingFilter]
