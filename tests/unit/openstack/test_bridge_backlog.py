"""What a bridge publishes while more hosts have changed than one poll reads."""

import math
from datetime import datetime
from types import SimpleNamespace
from unittest import mock

from scheduler_worker.openstack.bridge import bridge, cell
from tests.support.builders import Clock, load_conf


def test_a_host_that_waits_to_be_read_is_not_passed_off_as_current(monkeypatch):
    """Its old report would outrank another bridge's, and end the claims that one confirmed."""
    clock, guests, conf = Clock(1000), {"a": [], "b": []}, load_conf()

    def read(self, connection, hosts):
        common = {"cell_uuid": "cell", "traits": []}
        return {
            host: {(host, host): common | {"host": host, "uuid": host, "instances": guests[host]}}
            for host in hosts
        }

    def find_changes(self, connection, now):
        self._backlog.add(guests, urgent=True)

    monkeypatch.setattr(cell, "time", SimpleNamespace(time=clock, monotonic=clock))
    monkeypatch.setattr(cell.CellReader, "_read", read)
    monkeypatch.setattr(cell.CellReader, "_find_changes", find_changes)
    for module, name in (cell, "queries"), (bridge, "Placement"), (bridge, "ProviderCache"):
        monkeypatch.setattr(module, name, mock.MagicMock())
    publisher = mock.Mock()
    running_bridge = bridge.Bridge(conf, mock.Mock(), None, publisher, on_beat=None)
    running_bridge._provider_cache.describe.return_value = (
        {"traits": [], "placement_aggregates": []},
        math.inf,
    )
    mapping = SimpleNamespace(uuid="cell", disabled=False)
    reader = cell.CellReader(
        conf, mock.MagicMock(), None, mapping, running_bridge._apply_cell_update
    )
    running_bridge._cells["cell"] = bridge._KnownCell(reader, task=None)
    reader.poll()

    clock.now, guests = 2000, {host: [{"uuid": f"on-{host}"}] for host in guests}
    monkeypatch.setattr(cell, "HOSTS_PER_POLL", 1)
    reader.poll()
    running_bridge._publish_nodes()

    (reports,) = publisher.publish.call_args.args
    assert {
        each["host"]: (
            len(each["instances"]),
            datetime.fromisoformat(each["timestamp"]).timestamp(),
        )
        for each in reports
    } == {"a": (1, 2000), "b": (0, 1000)}
