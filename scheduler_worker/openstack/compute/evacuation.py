"""Follows one evacuation through Nova, and makes sure that it starts only if its host is off."""

import shlex

from openstack.compute.v2.server import Server
from openstack.compute.v2.service import Service

from scheduler_worker.openstack.compute.session import Refused
from scheduler_worker.openstack.compute.transfer import State, Transfer, described, has_ended

# This is Nova's code for the power state "shut down".
_SHUT_DOWN = 4


def why_not_fenced(service: Service, is_fenced: bool) -> str:
    """Says why the service's host may still be running its servers, or returns "".

    `is_fenced` is the operator's word that the host is off. A heartbeat overrules it.
    """
    force_down = f"openstack compute service set --down {shlex.quote(service.host)} nova-compute"
    if service.state == "up":
        return (
            f"Nova says that {service.host} is up. If it has only just been switched off, "
            f"wait a minute, or use `{force_down}`"
        )
    if is_fenced or service.is_forced_down:
        return ""
    return (
        f"{service.host} is silent, but may still be running its servers, and a second copy of one "
        f"would ruin a shared disk. Switch it off, and then give --fenced or use `{force_down}`"
    )


class Evacuation(Transfer):
    """A server that fails to be evacuated is usually left in ERROR, and can be evacuated again."""

    _must_be_stopped = False

    def _observe(self, server: Server, now: float) -> tuple[State, str]:
        record = self._cloud.last_migration(server.id)
        was_moving, task = self.state is State.MOVING, server.task_state
        is_open = (
            record is not None and record.migration_type == "evacuation" and not has_ended(record)
        )
        # Nova makes the server active first, and only then gives it its new host.
        if is_open and (task or (was_moving and not self._has_had_time_to_settle(now))):
            return State.MOVING, described(record)
        if server.compute_host == self.move.source and not was_moving:
            return State.WAITING, ""
        if server.compute_host == self.move.source or server.status == "ERROR":
            # Nova closes the record of a failure before it ends the task. And it may have finished
            # between our reading of the server and of the record.
            has_worked = record is not None and record.status == "done" and server.status != "ERROR"
            if (task or has_worked) and not self._has_had_time_to_settle(now):
                return State.MOVING, described(record)
            raise self._failure(server, record)
        if self._must_be_stopped and server.status == "ACTIVE":
            if not task:
                self._cloud.stop(server.id)
            return State.MOVING, "it is being stopped, as it was before"
        elsewhere = server.compute_host != self.move.target
        return State.DONE, f"it has gone to {server.compute_host} instead" if elsewhere else ""

    def _start(self, server: Server) -> None:
        source = self._cloud.service(self.move.source)
        if objection := why_not_fenced(source, self._circumstances.is_fenced):
            raise Refused(objection)
        self._check_target()
        # Nova keeps a stopped server stopped, but starts any that is in ERROR.
        self._must_be_stopped = server.status == "ERROR" and server.power_state == _SHUT_DOWN
        try:
            self._cloud.evacuate(server.id, self.move.target)
        except Refused as error:
            # Nova may refuse a server that was busy when its host died.
            if server.task_state:
                reset = f"openstack server set --state error {server.id}"
                raise Refused(
                    f"{str(error).removesuffix('.')}. End its task with `{reset}`"
                ) from None
            raise
