"""The messages between the Nova bridge and the workers."""

from scheduler_worker.model.value import Amount, NodeKey, Value

# The least silence, in seconds, that counts as a bridge's outage.
LEAST_SILENCE = 10.0
_MISSED_BEATS = 3


def refresh_topic(report_topic: str) -> str:
    """Returns the topic on which workers ask the bridges to read Nova's databases again."""
    return f"{report_topic}-bridges"


def outcome_topic(report_topic: str) -> str:
    """Returns the topic on which a shadow asks which nodes nova-scheduler chose."""
    return f"{report_topic}-outcomes"


class CastNumber(Value, frozen=True):
    """A bridge puts this in the context of each cast, so that a worker can tell if one is lost."""

    # This is the `sender` of its heartbeats. It is empty if the cast is not a bridge's.
    bridge: str = ""
    cast_number: int = 0


class Heartbeat(Value, frozen=True):
    """The bridge's heartbeat."""

    # The next heartbeat is due within this many seconds.
    interval: Amount
    # These are the UUIDs of the Nova cells whose databases do not answer.
    silent_cells: frozenset[str] = frozenset()
    # For each worker that asked for a refresh, this echoes the time in its latest request. The
    # reports that precede this heartbeat were read after that request.
    answers: dict[str, float] = {}
    # This tells one running bridge from another.
    sender: str = ""
    # The sender has published every node and aggregate since its last heartbeat.
    ends_round: bool = False
    # This says what is wrong with the load from Prometheus. It is None if the sender reads none.
    load_fault: str | None = None

    @property
    def longest_silence(self) -> float:
        """The seconds after this heartbeat until the bridge counts as silent."""
        return max(LEAST_SILENCE, _MISSED_BEATS * self.interval)


class NovaCall(Value, frozen=True):
    """A call to nova-scheduler, whose outcome a shadow asks for."""

    instance_uuids: tuple[str, ...]
    is_move: bool
    ignore_hosts: frozenset[str]
    # Nova's API had received the request by `began_at`, and the shadow its copy by `copied_at`.
    began_at: float
    copied_at: float


# This has the node that Nova gave each instance. It is empty if Nova refused the request.
ChosenNodes = tuple[NodeKey, ...]
