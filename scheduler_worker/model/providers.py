"""A node's resource providers in Placement, and how many instances they have room for."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import msgspec

from scheduler_worker.model.spec import GranularDemand, ResourceGroup
from scheduler_worker.model.value import LARGEST_FIGURE, Count, Value

# The search settles for what it has found after so many tries that led to nothing more.
MAX_DEAD_ENDS = 2_000


class Supply(Value, frozen=True, omit_defaults=True):
    resource: str
    # None if only the node's own provider has the class, so that its inventory says it all.
    free: Count | None = None
    min_unit: Count = 1
    max_unit: Count = LARGEST_FIGURE
    step_size: Annotated[int, msgspec.Meta(ge=1)] = 1

    def sells(self, amount: int) -> bool:
        return self.min_unit <= amount <= self.max_unit and amount % self.step_size == 0


class Provider(Value, frozen=True, omit_defaults=True):
    """Has no name, so that like nodes are judged once. The node's own comes first."""

    supplies: tuple[Supply, ...] = ()
    traits: frozenset[str] = frozenset()
    # The positions of the providers above it. A sharing provider has none.
    ancestors: frozenset[Count] = frozenset()


class _Part(NamedTuple):
    """What must come from one provider: a suffixed group, or one class of the unsuffixed one."""

    suffix: str
    amounts: tuple[tuple[str, int], ...]
    # The positions of the providers that would do if they were empty.
    sources: tuple[int, ...]


class Packing:
    """Placement's rules for allocation candidates, but for a group's `member_of` and `in_tree`."""

    def __init__(self, providers: Sequence[Provider], demand: GranularDemand) -> None:
        self._providers, self._demand = providers, demand
        self._supplies = {
            (at, supply.resource): supply
            for at, provider in enumerate(providers)
            for supply in provider.supplies
        }
        self._free = {
            key: math.inf if supply.free is None else supply.free
            for key, supply in self._supplies.items()
        }
        self._parts = [part for group in demand.groups for part in self._parts_of(group)]
        self._tries_left = MAX_DEAD_ENDS

    def count(self, most: int) -> int:
        """How many instances fit at once, up to `most`. Call it only once."""
        most, best, seen = int(min(most, self._upper_bound())), 0, set()
        instances = [self._place(())]
        while instances and best < most:
            if not next(instances[-1], False):
                instances.pop()
            elif (state := (len(instances), *self._free.values())) not in seen:
                seen.add(state)
                if len(instances) > best:
                    best = len(instances)
                    self._tries_left += len(self._parts)
                instances.append(self._place(()))
        return best

    def _parts_of(self, group: ResourceGroup) -> Iterator[_Part]:
        amounts = tuple(group.resources.items())
        required = group.required_traits if group.suffix else frozenset()
        for some in [amounts] if group.suffix else [(each,) for each in amounts]:
            sources = tuple(
                at
                for at, provider in enumerate(self._providers)
                if required <= provider.traits
                and group.forbidden_traits.isdisjoint(provider.traits)
                and all((at, x) in self._free and self._supplies[at, x].sells(n) for x, n in some)
            )
            yield _Part(group.suffix, some, sources)

    def _upper_bound(self) -> float:
        alike = Counter((part.amounts, part.sources) for part in self._parts)
        return min(
            (
                sum(self._times(at, amounts) for at in sources) / count
                for (amounts, sources), count in alike.items()
            ),
            default=math.inf,
        )

    def _times(self, at: int, amounts: tuple[tuple[str, int], ...]) -> float:
        """How often the provider could give that."""
        times = min((self._free[at, name] / amount for name, amount in amounts), default=math.inf)
        return times if math.isinf(times) else math.floor(times)

    def _place(self, chosen: tuple[int, ...]) -> Iterator[bool]:
        """Yields for each way to finish one instance, and holds what that takes until resumed."""
        if len(chosen) == len(self._parts):
            if self._is_allowed(chosen):
                yield True
            return
        part = self._parts[len(chosen)]
        for at in self._worth_trying(part, chosen):
            if self._tries_left <= 0:
                return
            self._tries_left -= 1
            self._take(at, part, 1)
            yield from self._place((*chosen, at))
            self._take(at, part, -1)

    def _take(self, at: int, part: _Part, times: int) -> None:
        for resource, amount in part.amounts:
            self._free[at, resource] -= times * amount

    def _worth_trying(self, part: _Part, chosen: tuple[int, ...]) -> list[int]:
        """The emptiest first, and only one of those that nothing tells apart."""
        is_isolated = part.suffix and self._demand.group_policy == "isolate"
        closed = {
            at for at, x in zip(chosen, self._parts, strict=False) if is_isolated and x.suffix
        }
        distinct: dict[object, int] = {}
        for at in part.sources:
            if at not in closed and self._times(at, part.amounts) >= 1:
                provider = self._providers[at]
                left = tuple(self._free[at, each.resource] for each in provider.supplies)
                is_special = at in chosen or self._demand.same_subtree
                distinct.setdefault(at if is_special else (provider, left), at)
        return sorted(distinct.values(), key=lambda at: -self._times(at, part.amounts))

    def _is_allowed(self, chosen: tuple[int, ...]) -> bool:
        taken: Counter[tuple[int, str]] = Counter()
        used: dict[str, set[int]] = {}
        for at, part in zip(chosen, self._parts, strict=True):
            taken.update({(at, resource): amount for resource, amount in part.amounts})
            used.setdefault(part.suffix, set()).add(at)
        traits = itertools.chain(*(self._providers[at].traits for at in used.get("", ())))
        return (
            all(amount <= self._supplies[key].max_unit for key, amount in taken.items())
            and self._demand.groups[0].required_traits.issubset(traits)
            and all(
                self._is_subtree({at for suffix in suffixes for at in used.get(suffix, ())})
                for suffixes in self._demand.same_subtree
            )
        )

    def _is_subtree(self, members: set[int]) -> bool:
        return any(
            all(top in self._providers[at].ancestors for at in members - {top}) for top in members
        )
