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
        may_look_up = names.may_be_a_server_name(given) and app.credentials.are_given
        if may_look_up and workers.is_behind_nova():
            id = app.credentials.cloud().server_id(given)
            return Found(id, workers.why(id)["decisions"])
    return Found(given, [])
