"""Asks Nova whether a plan's goal has been reached, once its moves are over."""

from collections.abc import Iterator
from typing import NamedTuple

from openstack.compute.v2.server import Server

from scheduler_worker.openstack.compute.api import CloudApi
from scheduler_worker.openstack.compute.retry import Retrier
from scheduler_worker.planning.moves.plan import Plan, PlannedMove

# The check waits this long for Nova to say where a new server is being built.
NEW_SERVER_WAIT_SECONDS = 120


class Shortfall(NamedTuple):
    """One reason why a goal is not true."""

    sentence: str
    # If this is set, the reason concerns only this one of the hosts that were to be emptied.
    host: str | None = None
    # The plan did not know that the server with this UUID was in the way.
    unplanned: str | None = None


def shortfalls(
    cloud: CloudApi, plan: Plan, done: list[PlannedMove], retry: Retrier
) -> list[Shortfall]:
    """Returns the reasons why the plan's goal is not true, now that these moves are done."""
    sentences = [
        f"Nova disables only whole hosts, so the node {node} may be given new servers."
        for node in plan.drain_nodes
    ]
    if plan.hosts_to_empty:
        evacuated = {move.instance for move in done if move.kind == "evacuate"}
        sentences += _in_error(cloud, sorted(evacuated), retry)
        return [*_why_not_empty(cloud, plan, retry), *map(Shortfall, sentences)]
    stuck = [
        f"{each.name or each.instance} is stuck: {each.reason}" if each.instance else each.reason
        for each in plan.stuck
    ]
    return list(map(Shortfall, [*_misplaced(cloud, done, retry), *stuck, *sentences]))


def _why_not_empty(cloud: CloudApi, plan: Plan, retry: Retrier) -> Iterator[Shortfall]:
    """Yields each reason why the hosts cannot be switched off or written off yet."""
    # A server goes from having no host, or from migrating, to being listed on its host. By asking
    # in that order, none can slip between two questions.
    for new in _still_without_a_host(cloud, retry) if plan.drain else ():
        yield Shortfall(f"{_named(new)} has no host yet, and may have been sent to one of these.")
    why_stuck = {each.instance: f"it is stuck: {each.reason}" for each in plan.stuck}
    why = {move.instance: "its move is not done" for move in plan.moves} | why_stuck
    why_not_dead = {each.host: "its host is not down" for each in plan.stuck if not each.instance}
    for host in plan.hosts_to_empty:
        sentences = dict(_in_transit(cloud, host, retry))
        for uuid in retry(cloud.occupancy, host).server_uuids:
            name = _named(server) if (server := retry(cloud.server, uuid)) else uuid
            reason = why.get(uuid) or why_not_dead.get(host, "it arrived after the plan was made")
            sentences[uuid] = f"{name} is on {host}: {reason}"
        for uuid, sentence in sentences.items():
            yield Shortfall(sentence, host, None if uuid in why else uuid)
        if host in plan.drain and retry(cloud.service, host).status != "disabled":
            yield Shortfall(f"{host} has been enabled again, so it may be given new servers.", host)


def _in_error(cloud: CloudApi, uuids: list[str], retry: Retrier) -> Iterator[str]:
    for uuid in uuids:
        if (server := retry(cloud.server, uuid)) and server.status == "ERROR":
            yield f"{_named(server)} is in ERROR. See `openstack server event list {uuid}`."


def _misplaced(cloud: CloudApi, done: list[PlannedMove], retry: Retrier) -> Iterator[str]:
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
