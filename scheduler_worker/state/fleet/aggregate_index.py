"""Which aggregates list which hosts."""

from scheduler_worker.model.records import Aggregate
from scheduler_worker.state.columns.index import Index


class AggregateIndex:
    """Finds aggregates by host name. An aggregate may list a host that has not reported yet."""

    def __init__(self) -> None:
        self._by_id: dict[str, Aggregate] = {}
        self._ids_by_name: Index[str, str] = Index()

    def listing(self, *names: str) -> tuple[Aggregate, ...]:
        """The aggregates that list any of these host or node names, exactly as they are spelt."""
        return tuple(x for x in self.listing_in_any_case(*names) if not x.hosts.isdisjoint(names))

    def listing_in_any_case(self, *names: str) -> list[Aggregate]:
        ids = {id: None for name in names for id in self._ids_by_name[name.lower()]}
        return [self._by_id[id] for id in ids]

    def replace(self, old: Aggregate | None, new: Aggregate | None) -> None:
        """Replaces one version of an aggregate with another. Either may be None."""
        old_names, new_names = lower_names(old), lower_names(new)
        if old:
            del self._by_id[old.id]
            for name in old_names - new_names:
                self._ids_by_name.remove(name, old.id)
        if new:
            self._by_id[new.id] = new
            for name in new_names - old_names:
                self._ids_by_name.add(name, new.id)


def lower_names(aggregate: Aggregate | None) -> set[str]:
    return {name.lower() for name in aggregate.hosts} if aggregate else set()
