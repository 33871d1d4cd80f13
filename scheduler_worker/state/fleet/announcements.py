"""What Nova's instance fanouts say runs where."""

from collections.abc import Iterable, Mapping

from scheduler_worker.model.limits import MAX_NODES
from scheduler_worker.model.report import Instance
from scheduler_worker.state.charges import Charges
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.fleet.state import HostState

# This is an instance, with the name of its node if the fanout gives one.
Announced = tuple[Instance, str | None]

_UNDESCRIBED: Announced = Instance(), None


class Announcements:
    """The instances on each host, according to Nova's fanouts.

    The fanouts name hosts, not nodes, and may arrive before a host's first report.
    """

    def __init__(self, fleet: Fleet, charges: Charges) -> None:
        self._fleet = fleet
        self._charges = charges
        self._by_host: dict[str, dict[str, Announced]] = {}

    def update(self, host: str, instances: Mapping[str, Announced]) -> None:
        self._set(host, {**self._by_host.get(host, {}), **instances})

    def delete(self, host: str, instance_uuid: str) -> None:
        self.sync(host, self._by_host.get(host, {}).keys() - {instance_uuid})

    def sync(self, host: str, instance_uuids: Iterable[str]) -> None:
        known = self._by_host.get(host, {})
        self._set(host, {uuid: known.get(uuid, _UNDESCRIBED) for uuid in instance_uuids})

    def forget(self, host: str) -> None:
        self._by_host.pop(host, None)

    def on(self, node: HostState) -> dict[str, Instance]:
        """Returns the instances that name this node.

        The host's first node also gets those that name no node that we know.
        """
        announced = self._by_host.get(node.host)
        if not announced:
            return {}
        is_first = self._fleet.nodes_of(node.host)[0] is node
        return {
            uuid: instance
            for uuid, (instance, nodename) in announced.items()
            if nodename == node.nodename
            or (is_first and not self._fleet.get((node.host, nodename or "")))
        }

    def _set(self, host: str, instances: dict[str, Announced]) -> None:
        if host not in self._by_host and len(self._by_host) >= MAX_NODES:
            return
        self._by_host[host] = instances
        for node in self._fleet.nodes_of(host):
            if node.report.instances is None:
                node.announced = self.on(node)
                self._charges.recount(node)
