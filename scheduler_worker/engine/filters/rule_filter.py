"""Turns any number of rules into a filter."""

import abc
import functools

import numpy as np

from scheduler_worker.engine.filters.rules import Rule
from scheduler_worker.engine.filters.steering import CouplesNodes
from scheduler_worker.plugin import Column, HostState, Mask, Search


class RuleFilter(CouplesNodes):
    """A filter that passes the nodes which satisfy every one of its rules."""

    looks_across_nodes = True

    @abc.abstractmethod
    def make_rules(self, search: Search) -> list[Rule]:
        """Returns the rules for this search: at least one, if the filter applies to the request."""

    def rules(self, search: Search) -> list[Rule]:
        return search.prepared(self.make_rules)

    def capacity(self, search: Search) -> Column:
        return functools.reduce(np.minimum, (rule.capacity() for rule in self.rules(search)))

    def mask(self, search: Search) -> Mask:
        masks = (rule.mask() for rule in self.rules(search))
        return functools.reduce(np.logical_and, masks, search.candidates)

    def couplings(self, search: Search) -> list[Rule]:
        return [rule for rule in self.rules(search) if rule.couples_nodes()]

    def why_not(self, host: HostState, search: Search) -> str:
        broken = (rule for rule in self.rules(search) if not rule.mask()[host.row])
        return "; ".join(rule.why_not(host) for rule in broken)
