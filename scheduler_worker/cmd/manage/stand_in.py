"""Answers questions about a snapshot in this process, as a worker would about its cache."""

import copy
import random
from collections.abc import Callable
from typing import Any, Self, TypeVar, Unpack

from oslo_config import cfg

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.client import Request
from scheduler_worker.client.request import to_arguments
from scheduler_worker.cmd.manage.flavors import Answer, Flavors, count_each
from scheduler_worker.engine.engine import Engine
from scheduler_worker.engine.filters.load import IoOpsFilter
from scheduler_worker.engine.filters.where import Conditions, nodes_where
from scheduler_worker.planning import capacity
from scheduler_worker.planning.explain.explanation import explain
from scheduler_worker.service.configuration import cache_settings, load_engine, request_reader
from scheduler_worker.service.host_summary import host_summary
from scheduler_worker.state.draft import Draft
from scheduler_worker.state.snapshot import Snapshot

T = TypeVar("T")

# Beside a reserve for failures, the flavors of a list share this much time for placing instances.
_SECONDS_FOR_A_LIST = 40


class StandIn:
    """Its `hosts_where`, `explain` and `capacity` are those of `Workers`."""

    def __init__(self, conf: cfg.ConfigOpts, engine: Engine, draft: Draft) -> None:
        self.engine, self.draft = engine, draft
        self._reader = request_reader(conf)

    @classmethod
    def of(cls, conf: cfg.ConfigOpts, snapshot: Snapshot) -> Self:
        draft = Draft(snapshot.restore(cache_settings(conf)), snapshot.taken_at)
        return cls(conf, load_engine(conf, random.Random(0)), draft)

    def hosts_where(self, conditions: Conditions) -> list[dict[str, Any]]:
        cache = self.draft.cache
        wanted = nodes_where(cache.fleet, conditions)
        nodes = sorted((x for x in cache.fleet.nodes if wanted[x.row]), key=lambda node: node.key)
        return [host_summary(node, cache, self.draft.now) for node in nodes]

    def explain(self, *, host: str | None = None, **request: Unpack[Request]) -> dict[str, Any]:
        read = self._reader.read(**to_arguments(request))
        return dict(plain(explain(self.engine, self.draft, read, host)))

    def capacity(self, **request: Unpack[Request]) -> Answer:
        return self.count(request)

    def room(self, flavors: Flavors) -> list[Answer]:
        """Counts each flavor for instances that come one by one, and so meet no limit on builds."""
        unhurried = copy.copy(self)
        unhurried.engine = self.engine.without_filters(IoOpsFilter)
        return unhurried.capacities(flavors)

    def capacities(self, flavors: Flavors) -> list[Answer]:
        seconds = _SECONDS_FOR_A_LIST / max(len(flavors), 2)
        return count_each(flavors, lambda request: self.count(request, seconds))

    def count(self, request: Request, seconds: float | None = None) -> Answer:
        """`seconds` is how long it may place instances beside a reserve, before it estimates."""

        def ask(question: Callable[[Engine, Draft], T]) -> T:
            with self.draft.trial():
                return question(self.engine, self.draft)

        read = self._reader.read(**to_arguments(request))
        return dict(plain(capacity.count(read, ask, ask, seconds)))


class Comparison(StandIn):
    """A changed fleet, each of whose counts has that of the `unchanged` one as `before`."""

    unchanged: StandIn

    def count(self, request: Request, seconds: float | None = None) -> Answer:
        # An estimate's error may be larger than the change, but two estimates err alike.
        old = self.unchanged.count(request, seconds)
        new = super().count(request, 0 if old.get("is_estimate") else seconds)
        if new.get("is_estimate") and old["is_exact"]:
            estimated = self.unchanged.count(request, 0)
            old = estimated if estimated.get("is_estimate") else old
        if not old["is_exact"]:
            new |= {"is_exact": False, "is_estimate": bool(old.get("is_estimate"))}
        return new | {"before": old["instances"]}
