"""The command `scheduler-manage status`."""

import time
from typing import Any

from scheduler_worker.cmd.manage.base import Arguments, Row, Showing
from scheduler_worker.cmd.manage.workers import connect
from scheduler_worker.cmd.worker.peers import WARMING_UP

_TOTALS = ("hosts", "hosts_up", "aggregates", "claims")
_SILENCE_SECONDS = 5
_ONLY_WATCHES = "This worker only watches. It places no servers."
_STRANGERS = "A program besides these workers takes calls. Is a nova-scheduler still running?"


class Status(Showing):
    """Show the cache, the queue of calls and every worker. Exits 1 if there is a problem."""

    def fields(self, args: Arguments) -> Row:
        conf = self.app.load_config()
        with connect(self.app, conf=conf) as workers:
            status = workers.status()
            # The broker notices at once that a worker has come or died, but its peers take a while.
            # We wait until they agree, so that a dead worker is not shown as healthy.
            deadline = time.monotonic() + _SILENCE_SECONDS
            while not _explains(status, workers.count) and time.monotonic() < deadline:
                time.sleep(0.25)
                workers.read_queue()
                status = workers.status()
        peers = sorted(status["workers"], key=lambda peer: peer["name"])
        has_strangers = workers.count > len(peers)
        self.exit_status = int(has_strangers or any(map(problems_of, peers)))
        return {name: status[name] for name in _TOTALS} | {
            **({"shadow": _ONLY_WATCHES} if conf.scheduler.shadow else {}),
            **_load(status),
            "queue_depth": workers.queue_depth,
            "queue_consumers": workers.count,
            **({"problem": _STRANGERS} if has_strangers else {}),
            "workers": [_summary(peer) for peer in peers],
        }


def _load(status: dict[str, Any]) -> Row:
    """Scheduling does not depend on load, so its faults make no worker unhealthy."""
    if not (load := status.get("load")):
        return {}
    return {"hosts_by_load": load["hosts"], "load_source": " ".join(load["faults"]) or "ok"}


def _explains(status: dict[str, Any], consumers: int) -> bool:
    """Whether the workers that are listed account for so many readers of the queue."""
    peers = status["workers"]
    return bool(sum(peer["takes_calls"] for peer in peers) <= consumers <= len(peers))


def problems_of(peer: dict[str, Any]) -> list[str]:
    return list(peer["problems"]) or ([] if peer["is_warm"] else [WARMING_UP])


def _summary(peer: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": peer["name"],
        "hosts_up": peer["status"].get("hosts_up"),
        "ledger_id": peer["ledger_id"],
        "health": " ".join(problems_of(peer)) or "ok",
    }
