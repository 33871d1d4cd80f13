"""Why a request was refused, as data. Each reader puts into words as much as it has room for."""

from typing import Self

from msgspec.structs import replace

from scheduler_worker.model.value import Value

# These are Nova's own words, which operators' tools and searches look for.
_NO_HOSTS = "There are not enough hosts available."
# Tenants are not told of this step, which keeps room for a failure.
FAILOVER_STEP = "failover"


class Step(Value, frozen=True):
    """How many nodes one check or filter was given, and how many it left."""

    name: str
    before: int
    after: int


class Refusal(Value, frozen=True, kw_only=True):
    """Why a request was refused.

    Tenants read nearly all of this, so nothing in it may name a host, or a hold of somebody else.
    """

    # The check or filter that left no node, and what it asks of one. With no step, it is the
    # request itself that is at fault, and `remark` says how.
    step: Step | None = None
    need: str = ""
    # These are the nodes that each step left for the first instance.
    counts: tuple[Step, ...] = ()
    # How many instances were asked for, and how many had a node when the next one found none.
    wanted: int = 1
    placed: int = 0
    # If this is true, the solver looked at all the instances at once, and `placed` is how many
    # `step` has room for.
    is_for_the_batch: bool = False
    # The message ends with these whole sentences, such as a guess at a misspelt zone.
    remark: str = ""
    is_fleet_empty: bool = False

    def __str__(self) -> str:
        return self.in_words()

    def for_tenant(self) -> Self:
        if self.step and self.step.name == FAILOVER_STEP:
            return type(self)(remark=_NO_HOSTS, wanted=self.wanted, placed=self.placed)
        return replace(self, counts=tuple(x for x in self.counts if x.name != FAILOVER_STEP))

    def in_words(self, with_preamble: bool = True, with_counts: bool = True) -> str:
        """Words the refusal. The cause comes before the counts, as Nova cuts a long fault short."""
        lacks_hosts = self.step is not None or self.is_fleet_empty
        sentences = (
            _NO_HOSTS if with_preamble and lacks_hosts else "",
            self._cause(),
            self._counts() if with_counts and self.step else "",
            self.remark,
        )
        return " ".join(filter(None, sentences))

    def _cause(self) -> str:
        if self.step is None:
            return "No host has reported to the scheduler." if self.is_fleet_empty else ""
        if self.is_for_the_batch:
            did = f"leaves room for {self.placed} of the {self.wanted} instances"
        else:
            hosts = "host" if self.step.before == 1 else f"{self.step.before} hosts"
            did = f"removed the last {hosts}"
            if self.wanted > 1:
                did += f" for instance {self.placed + 1} of {self.wanted}"
        return f"{self.step.name} {did}{f' (needs {self.need})' if self.need else ''}."

    def _counts(self) -> str:
        if self.is_for_the_batch:
            later = f"{self.counts[-1].after} with room for one or more"
        else:
            narrowing = (step for step in self.counts if step.after < step.before)
            later = ", ".join(f"{step.name} {step.after}" for step in narrowing)
        return f"Hosts left: {self.counts[0].before} at first, {later}."
