"""Tells which compute node each of Prometheus's targets is, so that nobody has to relabel.

A target is a value of the label `instance`: a name or an address, with or without a port.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from oslo_utils import netutils

from scheduler_worker.model.value import NodeKey
from scheduler_worker.openstack.bridge.cell import Report

_WITH_PORT = re.compile(r"\[(.+)\](?::\d+)?|([^:]+):\d+")


class TargetMatcher:
    """It remembers what it has learnt from guests, since a host may later be empty."""

    def __init__(self) -> None:
        self._learnt: dict[str, NodeKey] = {}

    def match(
        self,
        reports: Mapping[NodeKey, Report],
        guests: Mapping[str, Collection[str]],
        host_targets: Collection[str],
    ) -> dict[str, NodeKey]:
        """Returns the node of each target for which exactly one can be found.

        `guests` has the UUIDs that each target of the libvirt exporter shows. A target is matched
        by its name or address, or else by those guests, or else as another port of such a target.
        """
        names = _Names(reports)
        matched = {x: key for x in {*guests, *host_targets} if (key := names.node_at(x))}
        unmatched = {target: uuids for target, uuids in guests.items() if target not in matched}
        self._learn(reports, unmatched, {matched[x] for x in guests if x in matched})
        by_address = defaultdict(set)
        for target, key in self._learnt.items():
            by_address[_address_of(target)].add(key)
        beside = {x: key for x in host_targets if (key := _sole(by_address[_address_of(x)]))}
        return beside | self._learnt | matched

    def _learn(
        self,
        reports: Mapping[NodeKey, Report],
        guests: Mapping[str, Collection[str]],
        taken: set[NodeKey],
    ) -> None:
        """Gives each target the node that lists most of its guests."""
        votes = Counter[tuple[str, NodeKey]]()
        if guests:
            node_of = {x["uuid"]: key for key, each in reports.items() for x in each["instances"]}
            pairs = ((target, uuid) for target, uuids in guests.items() for uuid in uuids)
            votes.update((target, node_of[uuid]) for target, uuid in pairs if uuid in node_of)
        # For some minutes a target still shows the guests that have left it. So what was learnt is
        # given up only if its node has guests, and the target shows others in place of them.
        self._learnt = {
            target: key
            for target, key in self._learnt.items()
            if key in reports
            and (votes[target, key] or not (guests.get(target) and reports[key]["instances"]))
        }
        taken = taken | {key for target, key in self._learnt.items() if target in guests}
        target_of = {key: target for target, key in self._learnt.items()}
        for (target, key), count in votes.most_common():
            if target not in self._learnt and key not in taken and 2 * count > len(guests[target]):
                self._learnt.pop(target_of.get(key, ""), None)
                self._learnt[target] = key
                taken.add(key)


class _Names:
    """The names and addresses that Nova has for its nodes."""

    def __init__(self, reports: Mapping[NodeKey, Report]) -> None:
        self._nodes: dict[str, set[NodeKey]] = defaultdict(set)
        # Nova knows no domain of these nodes, so a target with any domain may be theirs.
        self._without_domain: dict[str, set[NodeKey]] = defaultdict(set)
        for key, report in reports.items():
            names = {name.lower() for name in key}
            for name in *names, *map(_first_label, names), report.get("host_ip") or "":
                self._nodes[name].add(key)
            for name in names if "." not in "".join(names) else ():
                self._without_domain[name].add(key)

    def node_at(self, target: str) -> NodeKey | None:
        if not (address := _address_of(target)):
            return None
        return _sole(self._nodes[address] or self._without_domain[_first_label(address)])


def _address_of(target: str) -> str:
    found = _WITH_PORT.fullmatch(target)
    return (found[1] or found[2] if found else target).lower().rstrip(".")


def _first_label(name: str) -> str:
    """An IP address is left whole."""
    return name if netutils.is_valid_ip(name) else name.partition(".")[0]


def _sole(keys: set[NodeKey]) -> NodeKey | None:
    return next(iter(keys)) if len(keys) == 1 else None
