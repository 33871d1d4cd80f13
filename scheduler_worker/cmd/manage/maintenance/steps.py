"""Takes the hosts of one round through their steps, and notes each step in the ledger.

A command may be killed between any two lines here. So a step is noted before it begins, and is
safe to repeat. Which hosts the run has disabled is not noted, as Nova keeps that in the reason.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from scheduler_worker.cmd.manage.maintenance import hooks
from scheduler_worker.cmd.manage.workers import Workers
from scheduler_worker.model import progress
from scheduler_worker.model.maintenance import HostStage
from scheduler_worker.model.text import abridged, duration, how_it_ended
from scheduler_worker.openstack.compute.retry import Retrier

if TYPE_CHECKING:
    from scheduler_worker.openstack.compute.api import CloudApi
    from scheduler_worker.openstack.compute.executor import Executor, Planner

# Nova calls a service up for a minute after its last heartbeat, and a host that has been told to
# reboot may still send one. Only a second shows that the host is back.
_HEARTBEATS = 2


class RunRecord:
    """The state of each host of a run, as the ledger has it."""

    def __init__(self, workers: Workers, name: str, holder: str, retry: Retrier) -> None:
        self.name = name
        self._workers, self._holder, self._retry = workers, holder, retry
        self.hosts = {each["host"]: each for each in retry(workers.show_maintenance, name)}

    def in_state(self, *states: str) -> list[str]:
        return [host for host, each in self.hosts.items() if each["state"] in states]

    def note(self, state: HostStage, reasons: Mapping[str, str], has_run: bool = False) -> None:
        """Gives these hosts the state. Raises if another command has taken the turn."""
        news = [
            {"host": host, "state": state, "reason": abridged(reason), "has_run": has_run}
            for host, reason in reasons.items()
        ]
        if news:
            self._retry(self._workers.update_maintenance, self._holder, self.name, news)
        self.hosts |= dict(zip(reasons, news, strict=True))

    def note_all(self, state: HostStage, hosts: Iterable[str], has_run: bool = False) -> None:
        self.note(state, dict.fromkeys(hosts, ""), has_run)


class Steps:
    def __init__(
        self, cloud: "CloudApi", record: RunRecord, retry: Retrier, say: Callable[[str], None]
    ) -> None:
        self._cloud = cloud
        self._record = record
        self._retry = retry
        self._say = say
        self._disabled_reason = f"scheduler-manage maintenance run {record.name}"[:255]

    def empty(
        self, hosts: Sequence[str], executor: "Executor", planner: "Planner"
    ) -> dict[str, str] | None:
        """Disables and drains the hosts. Returns why each that Nova does not confirm is not empty.

        It returns None if a move has left its server in ERROR.
        """
        self._record.note_all("emptying", set(hosts).intersection(self._record.in_state("waiting")))
        outcome = executor.pursue(planner, hosts, self._disabled_reason)
        reasons = {
            host: " ".join(
                f"{each.sentence.removesuffix('.')}."
                for each in outcome.shortfalls
                if each.host in (None, host)
            )
            for host in hosts
        }
        left = {host: reason for host, reason in reasons.items() if reason}
        if outcome.is_safe:
            return left
        self._say_each("is not empty", left)
        return None

    def run_command(self, hosts: Sequence[str], command: Sequence[str]) -> list[str]:
        """Runs the command for all the hosts at once, and returns those for which it succeeds."""
        self._record.note_all("running", hosts)
        succeeded = []
        # If anything fails here, the stack waits for the programs, as one may be half-way.
        with progress.hidden(), contextlib.ExitStack() as stack:
            running = {}
            for host in hosts:
                self._say(f"{host} is empty. Running the command.")
                try:
                    running[host] = stack.enter_context(hooks.start([*command, host]))
                except OSError as error:
                    self.fail({host: f"The command could not be started: {error.strerror}."})
            while running:
                for host in [host for host, each in running.items() if each.poll() is not None]:
                    if status := running.pop(host).wait():
                        self.fail({host: f"The command {how_it_ended(status)}."})
                    else:
                        self._record.note_all("running", [host], has_run=True)
                        succeeded.append(host)
                hooks.wait_briefly(running.values())
        return succeeded

    def return_to_service(self, hosts: Sequence[str], timeout: float) -> None:
        """Enables each host as soon as it is up. One that is not up in time fails."""
        if hosts:
            self._say(f"Waiting for heartbeats from {', '.join(hosts)}.")
        deadline = self._retry.now() + timeout
        heartbeats: dict[str, set[str]] = {host: set() for host in hosts}
        while heartbeats and self._retry.now() < deadline:
            for host, seen in list(heartbeats.items()):
                service = self._retry(self._cloud.service, host)
                # The first time that is seen is from before the command ended.
                seen.add(str(service.updated_at))
                if len(seen) > _HEARTBEATS and service.state == "up":
                    self._record.note_all("running", [host], has_run=True)
                    remark = self.enable(host)
                    self._record.note("done", {host: remark})
                    self._say(f"{host} is done. {remark}".rstrip())
                    del heartbeats[host]
            if heartbeats:
                self._retry.pause()
        late = f"Its service was not up {duration(timeout)} after the command."
        self.fail(dict.fromkeys(heartbeats, late), has_run=True)

    def enable(self, host: str) -> str:
        """Enables the host if it was this run that disabled it. Otherwise returns a remark."""

        def enable() -> str:
            if (service := self._cloud.service(host)).status == "disabled":
                if service.disabled_reason != self._disabled_reason:
                    reason = service.disabled_reason or "no reason was given"
                    return f"It stays disabled, as this run did not disable it: {reason}"
                self._cloud.enable(service)
            return ""

        return self._retry(enable)

    def skip(self, reasons: Mapping[str, str]) -> None:
        self._record.note("skipped", reasons)
        self._say_each("is SKIPPED", reasons)

    def fail(self, reasons: Mapping[str, str], has_run: bool = False) -> None:
        self._record.note("failed", reasons, has_run)
        self._say_each("has FAILED, and stays disabled", reasons)

    def _say_each(self, what: str, reasons: Mapping[str, str]) -> None:
        for host, reason in reasons.items():
            self._say(f"{host} {what}. {reason}")
