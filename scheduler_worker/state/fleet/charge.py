"""Room that is promised on a node, and that the node's own report does not show yet."""

from scheduler_worker.model.usage import Usage
from scheduler_worker.model.value import NodeKey


class Charge:
    """The room of one claim, or reserved room such as a free slot of a hold."""

    __slots__ = (
        "counts_instance",
        "counts_resources",
        "fitting_turn",
        "is_build",
        "is_reserved",
        "measured_cpus",
        "node_key",
        "occupant",
        "report_timestamp",
        "since",
        "usage",
    )

    def __init__(
        self,
        occupant: str,
        node_key: NodeKey,
        usage: Usage,
        fitting_turn: int,
        since: float,
        report_timestamp: float | None,
        is_reserved: bool = False,
    ) -> None:
        # Filters see an instance with this id on the node. For reserved room, it is the slot's id.
        self.occupant = occupant
        self.node_key = node_key
        self.usage = usage
        self.fitting_turn = fitting_turn
        # These are the time of the decision, and the timestamp of the node's
        # report that it went by.
        self.since = since
        self.report_timestamp = report_timestamp
        self.is_reserved = is_reserved
        # A build under way counts as one of the node's I/O operations.
        self.is_build = not is_reserved
        # This is as in `Claim`.
        self.measured_cpus: float | None = None
        # A report may show an instance's resources before it lists the instance, or after. Each
        # half stops counting here once the report has it.
        self.counts_resources = True
        self.counts_instance = True
