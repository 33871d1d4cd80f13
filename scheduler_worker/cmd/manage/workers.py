"""The connection to the running workers."""

import base64
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
from oslo_config import cfg

from scheduler_worker.bus.rpc.transport import rpc_url
from scheduler_worker.client import Client, ConfigError, SchedulerUnavailable
from scheduler_worker.cmd.manage import Manage
from scheduler_worker.cmd.manage.flavors import Answer, Flavors, count_each
from scheduler_worker.conf.history import own_topic
from scheduler_worker.model import progress

LOOKUP_SECONDS = 10
# Placing thousands of instances takes a while.
DECISION_SECONDS = 120
# The broker deals calls out in turn, so this many for each worker all but surely reach every one.
_CALLS_PER_WORKER = 20
# Each host may come with a long reason, and the call must fit in a message.
_HOSTS_PER_UPDATE = 200


class Workers(Client):
    """The client, and the calls that only these commands make."""

    # These are the `rules_of` the engine of the worker that made the last export.
    rules: list[str] | None = None

    def __init__(self, conf: cfg.ConfigOpts, timeout: float, topic: str) -> None:
        super().__init__(conf, topic=topic, timeout=timeout)
        if not names_a_broker(conf):
            raise ConfigError("[DEFAULT] transport_url is not set: pass a worker's --config-file")
        self.read_queue()

    def read_queue(self) -> None:
        """Asks the broker how many calls are waiting, and how many programs take them."""
        self.queue_depth, self.count = self._bus.queue_state(self._topic)

    def check_running(self) -> None:
        """With no worker, a call would wait out its time, and then be run by the next to start."""
        if not self.count:
            raise SchedulerUnavailable(
                f"No worker is taking calls on topic {self._topic!r}. "
                f"Calls waiting in its queue: {self.queue_depth}."
            )

    def status(self) -> dict[str, Any]:
        """A frozen worker is dealt its share of the calls, until the broker gives up on it."""
        for _ in range(self.count - 1):
            with contextlib.suppress(SchedulerUnavailable):
                return super().status()
        return super().status()

    def is_behind_nova(self) -> bool:
        return bool(self.status().get("has_bridge"))

    def export_parts(self, is_fresh: bool = False) -> Iterator[dict[str, Any]]:
        """The parts of one snapshot. Each has the export's keys, and some of each list's items."""
        with progress.task("Fetching hosts from a worker") as task:
            page = self._call("export", {"fresh": is_fresh, "packed": True}, version="1.7")
            self.rules = page.get("rules")
            while True:
                yield (part := msgspec.json.decode(base64.b64decode(page["part"])))
                if page["next"] is None:
                    return
                task.done += len(part["hosts"])
                arguments = {"id": page["id"], "offset": page["next"], "packed": True}
                if not (page := self._call_until_answered("export", arguments, version="1.7")):
                    raise SchedulerUnavailable("The worker that began the export no longer has it.")

    def capacities(self, flavors: Flavors) -> list[Answer]:
        return count_each(flavors, lambda request: self.capacity(**request))

    def hosts_where(self, conditions: Sequence[tuple[str, str]]) -> list[dict[str, Any]]:
        """As `list_hosts`, for the hosts that have all of these labels or aggregate metadata."""
        return list(self._paged("list_hosts", {"where": conditions}, "1.6"))

    def list_decisions(self, **query: Any) -> Iterator[dict[str, Any]]:
        with progress.task("Fetching decisions from a worker") as task:
            for decision in self._paged("list_decisions", query, "1.1"):
                task.done += 1
                yield decision

    def store_aggregate(self, aggregate: dict[str, Any]) -> None:
        self._call("store_aggregate", {"aggregate": aggregate}, version="1.2")

    def remove_aggregate(self, id: str) -> None:
        self._call("remove_aggregate", {"id": id}, version="1.2")

    def take_turn(
        self, holder: str, description: str, run: str | None, gives_way: bool = False
    ) -> dict[str, Any]:
        arguments = {"holder": holder, "description": description, "run": run}
        return dict(self._call("take_turn", arguments | {"gives_way": gives_way}, version="1.5"))

    def renew_turn(self, holder: str, moves: list[dict[str, Any]] | None = None) -> bool:
        return bool(self._call("renew_turn", {"holder": holder, "moves": moves}, version="1.5"))

    def end_turn(self, holder: str) -> None:
        self._call("end_turn", {"holder": holder}, version="1.4")

    def create_maintenance(
        self, holder: str, name: str, hosts: list[str], where: list[str]
    ) -> None:
        arguments = {"holder": holder, "name": name, "hosts": hosts, "where": where}
        self._call("create_maintenance", arguments, version="1.4")

    def update_maintenance(self, holder: str, name: str, hosts: list[dict[str, Any]]) -> None:
        for start in range(0, len(hosts), _HOSTS_PER_UPDATE):
            some = hosts[start : start + _HOSTS_PER_UPDATE]
            arguments = {"holder": holder, "name": name, "hosts": some}
            self._call("update_maintenance", arguments, version="1.4")

    def list_maintenance(self) -> list[dict[str, Any]]:
        return list(self._call("list_maintenance", {}, version="1.4"))

    def show_maintenance(self, name: str) -> list[dict[str, Any]]:
        return list(self._paged("show_maintenance", {"name": name}, "1.4"))

    def delete_maintenance(self, name: str) -> None:
        self._call("delete_maintenance", {"name": name}, version="1.4")

    def shadow_report(self, since: float | None) -> dict[str, Any]:
        return dict(self._call("shadow_report", {"since": since}, version="1.1"))

    def explain_refusal(self, name: str, host: str | None) -> dict[str, Any] | None:
        """Until it is in the history, only the worker that refused the request knows it."""
        return self._call_until_answered("explain_refusal", {"name": name, "host": host})

    def _call_until_answered(
        self, method: str, arguments: dict[str, Any], version: str = "1.0"
    ) -> dict[str, Any] | None:
        """Repeat a call that only one worker can answer. The others reply with None."""
        for _ in range(1 if self.count == 1 else _CALLS_PER_WORKER * self.count):
            if answer := self._call(method, arguments, version=version):
                return dict(answer)
        return None


def names_a_broker(conf: cfg.ConfigOpts) -> bool:
    rpc_url(conf)  # This registers the option.
    return conf.get_location("transport_url").location is not cfg.Locations.opt_default  # type: ignore[union-attr]


@contextlib.contextmanager
def connect(
    app: Manage,
    timeout: float = LOOKUP_SECONDS,
    topic_of: Callable[[cfg.ConfigOpts], str] = own_topic,
    conf: cfg.ConfigOpts | None = None,
) -> Iterator[Workers]:
    """Give `conf` if the command has loaded it already."""
    conf = app.load_config() if conf is None else conf
    with Workers(conf, app.options.timeout or timeout, topic_of(conf)) as workers:
        workers.check_running()
        yield workers
