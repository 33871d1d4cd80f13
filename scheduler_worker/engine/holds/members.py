"""Which members of which holds have slots that a request may take."""

from collections.abc import Iterable
from typing import NamedTuple

from scheduler_worker.model.errors import NoValidHost
from scheduler_worker.model.holds import HOLD_HINT, MEMBER_HINT, Hold, Member
from scheduler_worker.model.spec import Spec
from scheduler_worker.state.cache import HostCache
from scheduler_worker.state.columns.memo import Memo

_KEPT_ANSWERS = 256


class HoldMember(NamedTuple):
    hold: Hold
    member: Member

    @property
    def tag(self) -> tuple[str, str]:
        """What the cache files its free slots under."""
        return self.hold.id, self.member.name


def named_hold(spec: Spec, cache: HostCache) -> Hold | None:
    """The hold that the hint names, if the project may use it."""
    hold = cache.holds.named(spec.hint(HOLD_HINT) or "")
    return hold if hold and hold.project_id in (None, spec.project_id) else None


def named_members(spec: Spec, cache: HostCache) -> list[HoldMember]:
    """Those that the hints allow, smallest first. Raises NoValidHost if there are none."""
    name, member_name = spec.hint(HOLD_HINT), spec.hint(MEMBER_HINT)
    # Another project's hold gets the same words as none, so that its name cannot be guessed.
    if not (hold := named_hold(spec, cache)):
        if spec.project_id is None:
            raise NoValidHost(f"The request has no project, and so no hold named {name!r}.")
        raise NoValidHost(f"The project has no hold named {name!r}.")
    if member_name and all(member.name != member_name for member in hold.members):
        raise NoValidHost(f"Hold {name!r} has no member {member_name!r}.")
    if found := [x for x in large_enough(spec, [hold]) if member_name in (None, x.member.name)]:
        return found
    sizes = ", ".join(f"{key}={amount}" for key, amount in spec.demand.resources.items())
    raise NoValidHost(f"No slot of hold {name!r} is large enough for {sizes}.")


def open_members(spec: Spec, cache: HostCache) -> list[HoldMember]:
    """Those of the project's open holds that have free slots, smallest first.

    A project may have a thousand holds, and every boot of its asks, so the answer is kept.
    """
    if not cache.holds.any_open_to(spec.project_id):
        return []
    kept = cache.fleet.memo.fetch(_KeptAnswers, _KeptAnswers)
    if kept.basis != (basis := (cache.holds.version, cache.slots.replenished)):
        kept.basis = basis
        kept.answers.clear()

    def find() -> list[HoldMember]:
        found = large_enough(spec, cache.holds.open_to(spec.project_id))
        return [each for each in found if cache.slots.free_count(each.tag)]

    size = tuple(spec.demand.resources.items())
    return kept.answers.fetch((spec.project_id, size, repr(spec.hardware)), find)


class _KeptAnswers:
    def __init__(self) -> None:
        self.basis: object = None
        self.answers = Memo(_KEPT_ANSWERS)


def large_enough(spec: Spec, holds: Iterable[Hold]) -> list[HoldMember]:
    """The members whose slots have enough of each resource, the closest fit first."""
    asked, found = spec.demand.resources, list[tuple[float, HoldMember]]()
    for hold in holds:
        for member in hold.members:
            has = member.spec.demand.resources
            if all(amount <= has.get(name, 0) for name, amount in asked.items()):
                unused = sum(1 - asked.get(name, 0) / size for name, size in has.items() if size)
                found.append(
                    (unused + (member.spec.hardware != spec.hardware), HoldMember(hold, member))
                )
    return [each for _, each in sorted(found, key=lambda pair: pair[0])]


def free_slots_for(spec: Spec, cache: HostCache) -> int:
    """How many free slots, of anybody's hold, are large enough for one instance."""
    return sum(cache.slots.free_count(each.tag) for each in large_enough(spec, cache.holds))
