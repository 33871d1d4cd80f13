"""scheduler-manage status"""

from typing import Any

from scheduler_worker.cmd.manage.base import Arguments, Row, Showing
from scheduler_worker.cmd.manage.workers import connect

_TOTALS = ("hosts", "hosts_up", "aggregates", "claims")


class Status(Showing):
    """Show the cache, the queue of calls and every worker. Exits 1 if a worker is unhealthy."""

    def fields(self, args: Arguments) -> Row:
        with connect(self.app) as workers:
            status = workers.status()
        peers = sorted(status.get("workers", ()), key=lambda peer: peer["name"])
        self.exit_status = int(any(peer["problems"] for peer in peers))
        return {name: status[name] for name in _TOTALS} | {
            "queue_depth": workers.queue_depth,
            "queue_consumers": workers.count,
            "workers": [_summary(peer) for peer in peers],
        }


def _summary(peer: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": peer["name"],
        "hosts_up": peer["status"].get("hosts_up"),
        "ledger_id": peer["ledger_id"],
        "health": " ".join(peer["problems"]) or "ok",
    }
