"""What the Nova bridge and the workers tell each other. Their releases may differ: add only."""

from scheduler_worker.model.value import Amount, NodeKey, Value

# A beat is sent as a report of this service, which a worker that knows no beats ignores.
SERVICE_NAME = "nova-bridge"


def refresh_topic(report_topic: str) -> str:
    return f"{report_topic}-bridges"


def outcome_topic(report_topic: str) -> str:
    return f"{report_topic}-outcomes"


class Beat(Value, frozen=True):
    # How many seconds the next one may take.
    interval: Amount
    silent_cells: frozenset[str] = frozenset()
    # By asker, the time in its latest question. The reports before this beat were read later.
    answers: dict[str, float] = {}


class NovaCall(Value, frozen=True):
    """A call to nova-scheduler, whose outcome a shadow asks for."""

    instance_uuids: tuple[str, ...]
    is_move: bool
    ignore_hosts: frozenset[str]
    # Nova's API had the request by the first of these times, and the shadow by the second.
    began_at: float
    copied_at: float


# The node that Nova gave each instance. Empty if it refused.
ChosenNodes = tuple[NodeKey, ...]
