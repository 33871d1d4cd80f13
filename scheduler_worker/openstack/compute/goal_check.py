"""Asks Nova whether a plan's goal has been reached, once its moves are over."""

from collections.abc import Iterator

from openstack.compute.v2.server import Server

from scheduler_worker.openstack.compute.api import CloudApi
from scheduler_worker.openstack.compute.retry import Retrier
from scheduler_worker.planning.moves.plan import Plan, PlannedMove

# The check waits this long for Nova to say where a new server is being built.
NEW_SERVER_WAIT_SECONDS = 120


def why_not_drained(cloud: CloudApi, plan: Plan, retry: Retrier) -> list[str]:
    """Returns a sentence for each reason why the drained hosts cannot be switched off yet."""
    # A server goes from having no host, or from migrating, to being listed on its host. By asking
    # in that order, none can slip between two questions.
    left = [
        f"{_named(server)} has no host yet, and may have been sent to one of these."
        for server in _still_without_a_host(cloud, retry)
    ]
    why_stuck = {each.instance: f"it is stuck: {each.reason}" for each in plan.stuck}
    why = {move.instance: "its move is not done" for move in plan.moves} | why_stuck
    for host in plan.drain:
        in_transit = dict(_in_transit(cloud, host, retry))
        uuids = retry(cloud.occupancy, host).server_uuids
        left += [sentence for uuid, sentence in in_transit.items() if uuid not in uuids]
        for uuid in uuids:
            name = _named(server) if (server := retry(cloud.server, uuid)) else uuid
            reason = why.get(uuid, "it arrived after the plan was made")
            left.append(f"{name} is on {host}: {reason}")
        if retry(cloud.service, host).status != "disabled":
            left.append(f"{host} has been enabled again, so it may be given new servers.")
    return left


def misplaced_servers(cloud: CloudApi, done: list[PlannedMove], retry: Retrier) -> Iterator[str]:
    """Yields a sentence for each server that has gone elsewhere since its last move."""
    for uuid, target in {move.instance: move.target for move in done}.items():
        server = retry(cloud.server, uuid)
        if server and server.compute_host != target:
            yield f"{_named(server)} is on {server.compute_host or 'no host'}, not on {target}."


def _still_without_a_host(cloud: CloudApi, retry: Retrier) -> list[Server]:
    """Waits for the servers being scheduled to show a host, and returns those that do not.

    A server that was scheduled just before its host was disabled is not listed there at once. Later
    ones cannot be sent to a disabled host, so they are not waited for.
    """
    deadline = retry.now() + NEW_SERVER_WAIT_SECONDS
    waiting = retry(cloud.servers_without_a_host)
    while waiting and retry.now() < deadline:
        retry.pause()
        still = {server.id for server in retry(cloud.servers_without_a_host)}
        waiting = [server for server in waiting if server.id in still]
    return waiting


def _in_transit(cloud: CloudApi, host: str, retry: Retrier) -> Iterator[tuple[str, str]]:
    """Yields the UUID of each server that is moving from or to the host, with a sentence."""
    for record in retry(cloud.open_migrations, host):
        server = retry(cloud.server, record.server_id)
        # Old clouds have migration records that were never closed, so the server is checked too.
        if server and (server.task_state or server.status == "VERIFY_RESIZE"):
            last = retry(cloud.last_migration, server.id)
            if last and last.uuid == record.uuid:
                route = f"from {record.source_compute} to {record.dest_compute}"
                state = "is not confirmed" if record.status == "finished" else "has not ended"
                yield server.id, f"The move of {_named(server)} {route} {state}."


def _named(server: Server) -> str:
    return f"{server.name} ({server.id})"
