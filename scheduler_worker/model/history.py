"""What the history keeps of one decision."""

from typing import Any, Literal

from scheduler_worker.model.decision import Ranked
from scheduler_worker.model.refusal import Step
from scheduler_worker.model.value import Value

Outcome = Literal["placed", "refused", "failed"]


class Entry(Value, frozen=True):
    """These fields are a stored format: add only, and with defaults."""

    time: float
    outcome: Outcome
    request_id: str | None
    project_id: str | None
    instance_uuids: tuple[str, ...]
    selected: tuple[str, ...]
    reason: str | None
    steps: tuple[Step, ...]
    ranking: tuple[Ranked, ...]
    spec: dict[str, Any]
    filter_names: tuple[str, ...] = ()
    is_shadow: bool = False
    open_claims: int | None = None
    holds: tuple[str, ...] = ()

    @property
    def names(self) -> set[str]:
        return {*self.instance_uuids, *filter(None, [self.request_id])}
