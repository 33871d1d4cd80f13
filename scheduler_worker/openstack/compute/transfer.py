"""Follows one planned move through Nova, from its start to its end.

A move's state is read from Nova, so a second run of a plan goes on from where the first stopped.
"""

import enum
from collections.abc import Collection
from typing import NamedTuple

from openstack.compute.v2.migration import Migration
from openstack.compute.v2.server import Server

from scheduler_worker.model.text import duration
from scheduler_worker.openstack.compute.api import CloudApi
from scheduler_worker.openstack.compute.session import Refused
from scheduler_worker.openstack.migration_status import ENDED_MIGRATIONS
from scheduler_worker.planning.moves.obstacles import STATES, how_to_evacuate
from scheduler_worker.planning.moves.plan import PlannedMove

# Nova saves a server and the record of its migration one after the other. If they still disagree
# after this long, whatever was to save the second has died.
SETTLING_SECONDS = 60
_SAME_TARGET = "Plan again if the target is at fault, as this plan would try the same one"
# The planner lists the vm_states in which a server can be migrated. Nova's API shows each of those
# in capitals as the server's status, except that it calls a stopped server SHUTOFF.
_KIND_BY_STATUS = {
    "SHUTOFF" if state == "stopped" else state.upper(): kind
    for kind, states in STATES.items()
    if kind != "evacuate"
    for state in states
}
# For a server that cannot be migrated, this is the `openstack server` command to start with.
_COMMAND_BY_STATUS = {
    "SUSPENDED": "resume",
    "RESCUE": "unrescue",
    "VERIFY_RESIZE": "resize confirm",
    "ERROR": "event list",
}


class State(enum.Enum):
    WAITING = "waiting"
    # Nova is doing something else to the server, such as taking a snapshot.
    BUSY = "busy"
    MOVING = "moving"
    DONE = "done"
    FAILED = "FAILED"


class Circumstances(NamedTuple):
    """What a transfer must know of the plan that its move belongs to."""

    hosts_to_empty: Collection[str] = ()
    # The operator has said that the hosts to be evacuated are off.
    is_fenced: bool = False
    # The executor will make the next plan itself, so the operator is not told to.
    is_replanned: bool = False
    # The plan sends the same server to these hosts after this move.
    later_targets: Collection[str] = ()


class Transfer:
    """A live or cold migration."""

    def __init__(self, cloud: CloudApi, move: PlannedMove, circumstances: Circumstances) -> None:
        self.move = move
        self.state = State.WAITING
        # This explains the state to the operator.
        self.detail = ""
        # This is true if the server went into ERROR while this run was following its move.
        self.left_server_in_error = False
        # This is true if the move has failed, and it would be no use to try another.
        self.is_final = False
        # This is true if this run saw the move under way, and then done.
        self.has_moved = False
        self._cloud = cloud
        self._circumstances = circumstances
        self._disagreeing_since: float | None = None

    def advance(self, now: float, may_start: bool) -> None:
        """Updates `state` from Nova, and starts a waiting move if `may_start` is set."""
        try:
            server = self._cloud.server(self.move.instance)
            if server is None or server.status == "DELETED":
                self.state, self.detail = State.DONE, "the server has been deleted"
                return
            was_moving = self.state is State.MOVING
            self.state, self.detail = self._observe(server, now)
            self.has_moved = was_moving and self.state is State.DONE
            if may_start and self.state is State.WAITING:
                self._start(server)
                self.state = State.MOVING
        except Refused as error:
            self.fail(str(error))

    def fail(self, why: str, is_final: bool = False) -> None:
        self.state, self.detail, self.is_final = State.FAILED, why, is_final

    def give_up(self, seconds: float) -> None:
        uuid = self.move.instance
        if self.state is State.MOVING:
            advice = f"It may yet end: see `openstack server migration list --server {uuid}`"
        else:
            advice = f"See `openstack server event list {uuid}`"
        self.fail(f"after {duration(seconds)}, {self.detail}. {advice}", is_final=True)

    def _observe(self, server: Server, now: float) -> tuple[State, str]:
        """Returns the move's state and its detail, or raises Refused if the move has failed.

        A cold migration that has reached its target is confirmed here.
        """
        move, host, task = self.move, server.compute_host, server.task_state
        was_moving = self.state is State.MOVING
        if not host and server.status in _KIND_BY_STATUS:
            raise Refused("Nova does not show its host. This needs an administrator's credentials")
        # A deletion makes a migration fail, and that must not be taken for a fault of the cloud.
        if task == "deleting":
            return State.BUSY, "it is being deleted"
        if task and task.startswith(("migrating", "resize")):
            return self._while_moving(task, now)
        if host == move.source and not was_moving:
            return (State.BUSY, f"Nova is busy with it ({task})") if task else (State.WAITING, "")
        record = self._cloud.last_migration(move.instance)
        if server.status == "ERROR" or host == move.source:
            self.left_server_in_error = was_moving and server.status == "ERROR"
            raise self._failure(server, record)
        if host != move.target:
            emptied = self._circumstances.hosts_to_empty
            if host in self._circumstances.later_targets:
                return State.DONE, ""
            if move.source in emptied and host not in emptied:
                return State.DONE, f"it has gone to {host or 'the shelf'} instead"
            raise self._outdated(f"it is on {host or 'no host'} now")
        if server.status == "VERIFY_RESIZE":
            return self._confirm(record)
        # The source's resources are freed only once the migration's record has ended.
        if was_moving and not has_ended(record) and not self._has_had_time_to_settle(now):
            return State.MOVING, described(record)
        return State.DONE, ""

    def _failure(self, server: Server, record: Migration | None) -> Refused:
        # Nova gives the cause only for a server in ERROR.
        fault = f" ({server.fault['message']})" if server.fault else ""
        return self._outdated(
            f"it is {server.status} on {server.compute_host}{fault}, and {described(record)}. "
            f"See `openstack server event list {server.id}`",
            _SAME_TARGET,
        )

    def _outdated(self, why: str, advice: str = "Plan again") -> Refused:
        """Returns the error for a failure that another plan might avoid."""
        return Refused(why if self._circumstances.is_replanned else f"{why}. {advice}")

    def _while_moving(self, task: str, now: float) -> tuple[State, str]:
        uuid = self.move.instance
        record = self._cloud.last_migration(uuid)
        if not has_ended(record):
            self._disagreeing_since = None
            return State.MOVING, described(record)
        if not self._has_had_time_to_settle(now):
            return State.MOVING, f"Nova is still busy with it ({task})"
        raise Refused(
            f"{described(record)}, but its task is still {task}. Find the host that runs it, and "
            f"if Nova has that right, use `openstack server set --state active {uuid}`"
        )

    def _has_had_time_to_settle(self, now: float) -> bool:
        if self._disagreeing_since is None:
            self._disagreeing_since = now
        return now - self._disagreeing_since >= SETTLING_SECONDS

    def _confirm(self, record: Migration | None) -> tuple[State, str]:
        # To confirm somebody's resize would take away their chance to revert it.
        if not record or record.migration_type != "migration":
            raise Refused("its owner has yet to confirm a resize")
        if record.status == "finished":
            self._cloud.confirm(self.move.instance)
        return State.MOVING, "it is being confirmed"

    def _start(self, server: Server) -> None:
        move = self.move
        kind = self._kind_for(server)
        if self._cloud.service(move.source).state != "up":
            raise Refused(f"{move.source} is down: {how_to_evacuate(move.source)}")
        self._check_target()
        try:
            self._cloud.migrate(move.instance, move.target, is_live=kind == "live")
        except Refused as error:
            raise self._outdated(str(error).removesuffix("."), _SAME_TARGET) from None

    def _check_target(self) -> None:
        target = self._cloud.service(self.move.target)
        if (target.status, target.state) != ("enabled", "up"):
            faults = (
                each for each in (target.status, target.state) if each not in ("enabled", "up")
            )
            raise self._outdated(f"its target {target.host} is {' and '.join(faults)} now")

    def _kind_for(self, server: Server) -> str:
        """Returns "live" or "cold", as the server's status demands.

        It refuses a kind that the plan has not checked, since Nova starts some moves that it cannot
        finish.
        """
        planned, status = self.move.kind, server.status
        if not (kind := _KIND_BY_STATUS.get(status)):
            command = _COMMAND_BY_STATUS.get(status, "show")
            raise Refused(
                f"Nova does not migrate a server that is {status}. "
                f"Start with `openstack server {command} {server.id}`"
            )
        if planned and kind != planned:
            raise self._outdated(f"it is {status} now, and a {planned} move was planned")
        has_secrets = server.attached_volumes or "hw:tpm_version" in server.flavor.extra_specs
        if not planned and kind == "cold" and has_secrets:
            raise Refused(
                "it is stopped and has a vTPM or a volume, and this plan does not say that it "
                "can be moved so. Plan again"
            )
        return kind


def has_ended(record: Migration | None) -> bool:
    return record is None or record.status in ENDED_MIGRATIONS


def described(record: Migration | None) -> str:
    return f"its migration is {record.status}" if record else "it has no migration"
