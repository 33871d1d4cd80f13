"""Watcher's own `workload_balance`, with no database, broker or network."""

import logging
import types

from watcher.common import utils
from watcher.decision_engine.model import element, model_root
from watcher.decision_engine.strategy import strategies

from benchmarks.load_day import CORES, HOST_MB, HOT, MB_PER_VCPU, RATIO

logging.getLogger("watcher").setLevel(logging.ERROR)
# This only feeds a debug log, and would be most of an audit's time.
model_root.ModelRoot.to_string = lambda self: ""


class WatcherBalancer:
    """It runs one audit for each sample, with its threshold at our line."""

    def __init__(self, day):
        self._day, self._model = day, model_root.ModelRoot()
        self._servers = {server.uuid: server for server in day.servers}
        self._host_numbers = {}
        for number, servers in enumerate(day.on):
            node = _node(number)
            self._host_numbers |= {node.uuid: number, node.hostname: number}
            self._model.add_node(node)
            for each in servers:
                sizes = {"vcpus": each.vcpus, "memory": MB_PER_VCPU * each.vcpus, "disk": 10}
                instance = element.Instance(uuid=each.uuid, name=each.uuid, **sizes)
                self._model.add_instance(instance)
                self._model.map_instance(instance, node)

    def __call__(self, sample):
        # An audit takes long, and moves nothing unless a host is at the threshold.
        if self._day.busy(sample).max() < HOT * CORES:
            return []

        def percent_busy(instance, *unused):
            server = self._servers[instance.uuid]
            return 100 * server.cpus[sample] / server.vcpus

        strategy = strategies.WorkloadBalance(config=types.SimpleNamespace(datasources=None))
        # The strategy makes its moves in this model.
        strategy._compute_model = self._model
        strategy._datasource_backend = types.SimpleNamespace(statistic_aggregation=percent_busy)
        defaults = {key: x["default"] for key, x in strategy.get_schema()["properties"].items()}
        strategy.input_parameters = utils.Struct(defaults | {"threshold": 100 * HOT})
        moves = (action["input_parameters"] for action in strategy.execute().actions)
        return [
            (self._servers[each["resource_id"]], self._host_numbers[each["destination_node"]])
            for each in moves
        ]


def _node(number):
    return element.ComputeNode(
        uuid=f"00000000-0000-4000-8000-{number:012x}",
        hostname=f"cn-{number}",
        vcpus=CORES,
        vcpu_reserved=0,
        vcpu_ratio=RATIO,
        memory=HOST_MB,
        memory_mb_reserved=0,
        memory_ratio=1.0,
        disk=9999,
        disk_gb_reserved=0,
        disk_ratio=1.0,
    )
