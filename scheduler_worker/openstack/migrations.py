"""Carries out a plan through Nova's API.

Nothing is remembered but what Nova says of each server, so a second run goes on from the first.
A move names its host, which Nova puts to the scheduler: none is forced.
"""

import itertools
import time
from collections.abc import Callable, Collection
from typing import Any
from urllib.parse import quote

from keystoneauth1 import adapter, exceptions

from scheduler_worker.model.errors import SchedulerError
from scheduler_worker.openstack.bridge.queries import ENDED_MIGRATIONS
from scheduler_worker.planning.plan import Plan, PlannedMove

# The first in which a named host cannot bypass the scheduler.
MICROVERSION = "2.68"
POLL_SECONDS = 1
_HOST, _TASK = "OS-EXT-SRV-ATTR:host", "OS-EXT-STS:task_state"


class MoveFailed(SchedulerError):
    pass


class Migrations:
    """A host sends one server at a time, as Nova's default is, and receives one."""

    def __init__(
        self, nova: adapter.Adapter, plan: Plan, parallel: int, say: Callable[[str], None]
    ) -> None:
        self._nova = nova
        self._plan = plan
        self._parallel = parallel
        self._say = say
        self.done: list[PlannedMove] = []
        self.under_way: list[PlannedMove] = []
        self.failed: list[PlannedMove] = []
        self._started: set[PlannedMove] = set()

    def run(self) -> None:
        for host in self._plan.drain:
            if (service := self._service(host))["status"] != "disabled":
                change = {"status": "disabled", "disabled_reason": "drained by scheduler-manage"}
                self._call("PUT", f"/os-services/{service['id']}", change)
                self._say(f"Disabled {host}.")
        in_order = sorted(self._plan.moves, key=lambda move: move.wave)
        for _, wave in itertools.groupby(in_order, lambda move: move.wave):
            if not self.failed:
                self._run_wave(list(wave))

    def _run_wave(self, moves: list[PlannedMove]) -> None:
        waiting = [move for move in moves if self._advance(move, may_start=False)]
        while self.under_way or (waiting and not self.failed):
            for move in list(waiting):
                if self._has_its_turn(move):
                    waiting.remove(move)
                    self._advance(move, may_start=True)
            if self.under_way:
                time.sleep(POLL_SECONDS)
            waiting += [each for each in list(self.under_way) if self._advance(each, False)]

    def _has_its_turn(self, move: PlannedMove) -> bool:
        return not (
            self.failed
            or len(self.under_way) >= self._parallel
            or any(move.source == o.source or move.target == o.target for o in self.under_way)
        )

    def _advance(self, move: PlannedMove, may_start: bool) -> bool:
        """Files the move by the state of its server. Returns whether it is yet to be started."""
        try:
            state = self._state(move)
            if state == "waiting" and may_start:
                state = self._start(move)
        except MoveFailed as error:
            state = f"FAILED: {error}"
            self.failed.append(move)
        was_under_way = move in self.under_way
        if state in ("moving", "busy"):
            if was_under_way:
                return False
            self.under_way.append(move)
        elif was_under_way:
            self.under_way.remove(move)
        if state in ("done", "deleted"):
            self.done.append(move)
        if state != "waiting":
            progress = f"[{len(self.done)}/{len(self._plan.moves)}]"
            self._say(f"{progress} {move.instance} {move.source} -> {move.target}: {state}")
        return state == "waiting"

    def _state(self, move: PlannedMove) -> str:
        if not (server := self._server(move)):
            return "deleted"
        host, status = server[_HOST], server["status"]
        if server[_TASK]:
            return "moving" if server[_TASK].startswith(("migrating", "resize")) else "busy"
        if host == move.source and move not in self._started:
            return "waiting"
        path = f"/os-migrations?instance_uuid={quote(move.instance, '')}"
        last: dict[str, Any] = next(iter(self._call("GET", path)["migrations"]), {})
        if status == "ERROR" or host == move.source:
            raise MoveFailed(
                f"it is {status} on {host}, and its migration is {last.get('status', 'unknown')}: "
                f"see `openstack server event list {move.instance}`"
            )
        later = (m for m in self._plan.moves if m.instance == move.instance and m.wave > move.wave)
        if host in (each.target for each in later):
            return "done"
        if host != move.target:
            raise MoveFailed(f"it is on {host} now: plan again")
        if status == "VERIFY_RESIZE":
            if last.get("migration_type") != "migration":
                raise MoveFailed("its owner has yet to confirm a resize")
            if last["status"] == "finished":
                self._act(move, {"confirmResize": None}, expected=[409])
            return "moving"
        # The source's room is free only once the migration has ended.
        return (
            "moving"
            if move in self.under_way and last.get("status") not in ENDED_MIGRATIONS
            else "done"
        )

    def _start(self, move: PlannedMove) -> str:
        service = self._service(move.target)
        if (service["status"], service["state"]) != ("enabled", "up"):
            raise MoveFailed(f"{move.target} is {service['status']} and {service['state']} now")
        if self._server(move).get("status") == "SHUTOFF":
            self._act(move, {"migrate": {"host": move.target}})
        else:
            self._act(move, {"os-migrateLive": {"host": move.target, "block_migration": "auto"}})
        self._started.add(move)
        return "moving"

    def _server(self, move: PlannedMove) -> dict[str, Any]:
        found = self._call("GET", f"/servers/{quote(move.instance, '')}", expected=[404])
        if found and _HOST not in found["server"]:
            raise MoveFailed(
                "Nova does not show its host: these are no administrator's credentials"
            )
        return dict(found.get("server", {}))

    def _service(self, host: str) -> dict[str, Any]:
        path = f"/os-services?binary=nova-compute&host={quote(host, '')}"
        for service in self._call("GET", path)["services"]:
            return dict(service)
        raise MoveFailed(f"Nova has no compute host named {host!r}")

    def _act(self, move: PlannedMove, action: Any, expected: Collection[int] = ()) -> None:
        self._call("POST", f"/servers/{quote(move.instance, '')}/action", action, expected)

    def _call(
        self, method: str, path: str, body: Any = None, expected: Collection[int] = ()
    ) -> Any:
        """An `expected` failure is an empty answer."""
        headers = {"OpenStack-API-Version": f"compute {MICROVERSION}"}
        try:
            response = self._nova.request(path, method, json=body, headers=headers, raise_exc=False)
            if response.status_code in expected or (response.ok and not response.content):
                return {}
            if response.ok:
                return response.json()
        except (exceptions.ClientException, ValueError) as error:
            raise SchedulerError(f"Nova cannot be reached: {error}") from None
        raise MoveFailed(f"Nova answered {response.status_code}: {response.text[:500].strip()}")
