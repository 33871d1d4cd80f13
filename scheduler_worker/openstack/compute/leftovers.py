"""What Nova says is still to be done, once the moves of a plan are over."""

from collections.abc import Iterator

from openstack.compute.v2.server import Server

from scheduler_worker.openstack.compute.api import CloudApi
from scheduler_worker.openstack.compute.patience import Patience
from scheduler_worker.planning.moves.plan import Plan, PlannedMove

# How long to wait for Nova to say where a new server is being built.
LANDING_SECONDS = 120


def on_hosts(cloud: CloudApi, plan: Plan, ask: Patience) -> list[str]:
    """Why it is not yet safe to switch off the hosts that the plan drains."""
    # A server goes from having no host, or from migrating, to being listed on its host. By asking
    # in that order, none can slip between two questions.
    left = [
        f"{_named(server)} has no host yet, and may have been sent to one of these."
        for server in _still_without_a_host(cloud, ask)
    ]
    why_stuck = {each.instance: f"it is stuck: {each.reason}" for each in plan.stuck}
    why = {move.instance: "its move is not done" for move in plan.moves} | why_stuck
    for host in plan.drain:
        in_transit = dict(_in_transit(cloud, host, ask))
        uuids = ask(cloud.occupancy, host).server_uuids
        left += [sentence for uuid, sentence in in_transit.items() if uuid not in uuids]
        for uuid in uuids:
            name = _named(server) if (server := ask(cloud.server, uuid)) else uuid
            reason = why.get(uuid, "it arrived after the plan was made")
            left.append(f"{name} is on {host}: {reason}")
        if ask(cloud.service, host).status != "disabled":
            left.append(f"{host} has been enabled again, so it may be given new servers.")
    return left


def out_of_place(cloud: CloudApi, done: list[PlannedMove], ask: Patience) -> Iterator[str]:
    """The servers that have gone elsewhere since their last move."""
    for uuid, target in {move.instance: move.target for move in done}.items():
        server = ask(cloud.server, uuid)
        if server and server.compute_host != target:
            yield f"{_named(server)} is on {server.compute_host or 'no host'}, not on {target}."


def _still_without_a_host(cloud: CloudApi, ask: Patience) -> list[Server]:
    """A server that was scheduled just before its host was disabled is not listed there at once.

    Later ones cannot be sent to a disabled host, so they are not waited for.
    """
    deadline = ask.now() + LANDING_SECONDS
    waiting = ask(cloud.servers_without_a_host)
    while waiting and ask.now() < deadline:
        ask.pause()
        still = {server.id for server in ask(cloud.servers_without_a_host)}
        waiting = [server for server in waiting if server.id in still]
    return waiting


def _in_transit(cloud: CloudApi, host: str, ask: Patience) -> Iterator[tuple[str, str]]:
    for record in ask(cloud.open_migrations, host):
        server = ask(cloud.server, record.server_id)
        # Old clouds have records that were never closed, of servers that are long at rest.
        if server and (server.task_state or server.status == "VERIFY_RESIZE"):
            last = ask(cloud.last_migration, server.id)
            if last and last.uuid == record.uuid:
                route = f"from {record.source_compute} to {record.dest_compute}"
                state = "is not confirmed" if record.status == "finished" else "has not ended"
                yield server.id, f"The move of {_named(server)} {route} {state}."


def _named(server: Server) -> str:
    return f"{server.name} ({server.id})"
