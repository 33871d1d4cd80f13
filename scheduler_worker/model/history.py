"""What the history keeps of one decision."""

from typing import Any, Literal

from scheduler_worker.model.decision import Ranked
from scheduler_worker.model.refusal import Step
from scheduler_worker.model.value import Value

DecisionOutcome = Literal["placed", "refused", "failed"]


class HistoryEntry(Value, frozen=True):
    """One recorded decision. The history stores these, so only add fields, with defaults."""

    time: float
    outcome: DecisionOutcome
    request_id: str | None
    project_id: str | None
    instance_uuids: tuple[str, ...]
    # This has the host that was chosen for each instance.
    selected: tuple[str, ...]
    reason: str | None
    steps: tuple[Step, ...]
    ranking: tuple[Ranked, ...]
    # This is the RequestSpec, reduced to the keys that may be stored.
    spec: dict[str, Any]
    filter_names: tuple[str, ...] = ()
    is_shadow: bool = False
    open_claims: int | None = None
    holds: tuple[str, ...] = ()

    @property
    def names(self) -> set[str]:
        """The ids by which the entry can be looked up: its instances' and its request's."""
        return {*self.instance_uuids, *filter(None, [self.request_id])}
