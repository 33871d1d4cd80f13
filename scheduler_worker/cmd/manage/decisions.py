"""Finds the history's decisions on what the operator has named."""

from typing import Any, NamedTuple

from scheduler_worker.cmd.manage import Manage, names
from scheduler_worker.cmd.manage.workers import connect

HOW_TO_NAME = "an instance's UUID, a request id or, with credentials, a server's name"


class Found(NamedTuple):
    # This is the instance's UUID or the request id, also where a server's name was given.
    id: str
    # These are in order, the oldest first.
    decisions: list[dict[str, Any]]


def decisions_on(app: Manage, given: str) -> Found:
    with connect(app) as workers:
        # Nova's ids are in lower case, but the operator may have copied one in capitals.
        for id in dict.fromkeys([given, given.lower()]):
            if decisions := workers.why(id)["decisions"]:
                return Found(id, decisions)
        if _may_look_up(app, given) and workers.is_behind_nova():
            id = app.credentials.cloud().server_id(given)
            return Found(id, workers.why(id)["decisions"])
    return Found(given, [])


def id_of(app: Manage, given: str) -> str:
    """Returns the UUID of the server with this name, or else the id that was given."""
    return decisions_on(app, given).id if _may_look_up(app, given) else given


def _may_look_up(app: Manage, given: str) -> bool:
    return names.may_be_a_server_name(given) and app.credentials.are_given
