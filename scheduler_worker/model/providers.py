"""A node's resource providers in Placement, and how many instances they have room for."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import msgspec

from scheduler_worker.model.spec import GranularDemand, ResourceGroup
from scheduler_worker.model.value import LARGEST_FIGURE, Count, Value

# The search settles for its best count after this many tries that did not improve on it.
MAX_DEAD_ENDS = 2_000


class Supply(Value, frozen=True, omit_defaults=True):
    """A provider's inventory of one resource class, under the field names of Placement."""

    resource: str
    # This is None if only the node's own provider has the class.
    # The report's inventory then decides.
    free: Count | None = None
    min_unit: Count = 1
    max_unit: Count = LARGEST_FIGURE
    step_size: Annotated[int, msgspec.Meta(ge=1)] = 1

    def allows(self, amount: int) -> bool:
        return self.min_unit <= amount <= self.max_unit and amount % self.step_size == 0


class Provider(Value, frozen=True, omit_defaults=True):
    """One resource provider. In a node's tuple of providers, the node's own comes first.

    A provider has no name or UUID here, so that similar nodes compare equal and are judged once.
    """

    supplies: tuple[Supply, ...] = ()
    traits: frozenset[str] = frozenset()
    # These are the indexes of the providers above this one. A sharing provider has none.
    ancestors: frozenset[Count] = frozenset()


class _Part(NamedTuple):
    """What one provider must supply whole: a suffixed group, or a class of the unsuffixed one."""

    suffix: str
    amounts: tuple[tuple[str, int], ...]
    # These are the indexes of the providers that could supply it if nothing were in use.
    sources: tuple[int, ...]


class Packing:
    """Counts the instances that fit on one node's providers, by a depth-first search.

    It follows Placement's rules for allocation candidates, except that it ignores a group's
    `member_of` and `in_tree`.
    """

    def __init__(self, providers: Sequence[Provider], demand: GranularDemand) -> None:
        self._providers, self._demand = providers, demand
        self._supplies = {
            (index, supply.resource): supply
            for index, provider in enumerate(providers)
            for supply in provider.supplies
        }
        self._free = {
            key: math.inf if supply.free is None else supply.free
            for key, supply in self._supplies.items()
        }
        self._parts = [part for group in demand.groups for part in self._parts_of(group)]
        self._tries_left = MAX_DEAD_ENDS
        # This is true once the search has left out a way that it had no tries left for.
        self._has_run_out = False
        # After `count`, this is true if more instances may fit than it found.
        self.has_given_up = False

    def count(self, most: int) -> int:
        """Returns how many instances fit at once, up to `most`.

        Call it only once, because the search does not give back what it has taken.
        """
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
        self.has_given_up = self._has_run_out and best < most
        return best

    def _parts_of(self, group: ResourceGroup) -> Iterator[_Part]:
        amounts = tuple(group.resources.items())
        required = group.required_traits if group.suffix else frozenset()
        for wanted in [amounts] if group.suffix else [(each,) for each in amounts]:
            sources = tuple(
                index
                for index, provider in enumerate(self._providers)
                if required <= provider.traits
                and group.forbidden_traits.isdisjoint(provider.traits)
                and all(
                    (index, x) in self._free and self._supplies[index, x].allows(n)
                    for x, n in wanted
                )
            )
            yield _Part(group.suffix, wanted, sources)

    def _upper_bound(self) -> float:
        alike = Counter((part.amounts, part.sources) for part in self._parts)
        return min(
            (
                sum(self._times_available(index, amounts) for index in sources) / count
                for (amounts, sources), count in alike.items()
            ),
            default=math.inf,
        )

    def _times_available(self, index: int, amounts: tuple[tuple[str, int], ...]) -> float:
        """Returns how many times over the provider could still supply these amounts."""
        times = min(
            (self._free[index, name] / amount for name, amount in amounts), default=math.inf
        )
        return times if math.isinf(times) else math.floor(times)

    def _place(self, chosen: tuple[int, ...]) -> Iterator[bool]:
        """Yields once for each way to place one instance, given the providers of its first parts.

        The resources stay taken while the generator is suspended, so the next instance sees them in
        use.
        """
        if len(chosen) == len(self._parts):
            if self._is_allowed(chosen):
                yield True
            return
        part = self._parts[len(chosen)]
        for index in self._worth_trying(part, chosen):
            if self._tries_left <= 0:
                self._has_run_out = True
                return
            self._tries_left -= 1
            self._take(index, part, 1)
            yield from self._place((*chosen, index))
            self._take(index, part, -1)

    def _take(self, index: int, part: _Part, times: int) -> None:
        for resource, amount in part.amounts:
            self._free[index, resource] -= times * amount

    def _worth_trying(self, part: _Part, chosen: tuple[int, ...]) -> list[int]:
        """Returns the providers to try, emptiest first, and only one of any that are equivalent."""
        is_isolated = part.suffix and self._demand.group_policy == "isolate"
        excluded = {
            index for index, x in zip(chosen, self._parts, strict=False) if is_isolated and x.suffix
        }
        distinct: dict[object, int] = {}
        for index in part.sources:
            if index not in excluded and self._times_available(index, part.amounts) >= 1:
                provider = self._providers[index]
                left = tuple(self._free[index, each.resource] for each in provider.supplies)
                is_distinct = index in chosen or self._demand.same_subtree
                distinct.setdefault(index if is_distinct else (provider, left), index)
        return sorted(
            distinct.values(), key=lambda index: -self._times_available(index, part.amounts)
        )

    def _is_allowed(self, chosen: tuple[int, ...]) -> bool:
        """Checks the rules that span an instance's parts: `max_unit`, traits and `same_subtree`."""
        taken: Counter[tuple[int, str]] = Counter()
        used: dict[str, set[int]] = {}
        for index, part in zip(chosen, self._parts, strict=True):
            taken.update({(index, resource): amount for resource, amount in part.amounts})
            used.setdefault(part.suffix, set()).add(index)
        traits = itertools.chain(*(self._providers[index].traits for index in used.get("", ())))
        return (
            all(amount <= self._supplies[key].max_unit for key, amount in taken.items())
            and self._demand.groups[0].required_traits.issubset(traits)
            and all(
                self._is_subtree({index for suffix in suffixes for index in used.get(suffix, ())})
                for suffixes in self._demand.same_subtree
            )
        )

    def _is_subtree(self, members: set[int]) -> bool:
        return any(
            all(top in self._providers[index].ancestors for index in members - {top})
            for top in members
        )
