"""Adds claims and reserved room to what each node has reported. Nothing else charges a node."""

from collections.abc import Iterable

from scheduler_worker.model.value import NodeKey
from scheduler_worker.state.columns.index import Index
from scheduler_worker.state.fleet.charge import Charge
from scheduler_worker.state.fleet.fleet import Change, Fleet
from scheduler_worker.state.fleet.state import HostState
from scheduler_worker.state.hardware.fit import consume


class Charges:
    """The charges on each node.

    One on a node that has not reported counts from its first report.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._by_node: Index[NodeKey, Charge] = Index()

    def on_node(self, key: NodeKey) -> tuple[Charge, ...]:
        return self._by_node[key]

    def next_fitting_turn(self, key: NodeKey) -> int:
        return 1 + max((charge.fitting_turn for charge in self._by_node[key]), default=0)

    def update(self, removed: Iterable[Charge], added: Iterable[Charge]) -> None:
        """Removes and adds charges. Each node's row is written once, however many are on it."""
        by_node: dict[NodeKey, tuple[list[Charge], list[Charge]]] = {}
        for charge in removed:
            self._by_node.remove(charge.node_key, charge)
            by_node.setdefault(charge.node_key, ([], []))[0].append(charge)
        for charge in added:
            self._by_node.add(charge.node_key, charge)
            by_node.setdefault(charge.node_key, ([], []))[1].append(charge)
        for key, (gone, new) in by_node.items():
            if not (node := self._fleet.get(key)):
                continue
            if _needs_recount(node, gone, new) or self._is_out_of_order(key, new):
                self.recount(node)
                continue
            for charge in gone:
                self._fleet.release_reserved(node, charge)
            self._charge(node, new)
            has_hardware = any(charge.usage.hardware for charge in new)
            self._fleet.write(node, Change.HARDWARE if has_hardware else Change.USAGE)

    def recount(self, node: HostState, change: Change = Change.USAGE) -> None:
        """Go back to the node's report, and add all of its charges again."""
        hardware_before = node.hardware, node.hardware_overbooked, node.reserved_hardware
        charges = self._by_node[node.key]
        if node.spare and node.spare.settle(node, (charge.usage for charge in charges)):
            change = Change.FACTS
        self._fleet.drop_charges(node)
        self._charge(node, sorted(charges, key=_fitting_order))
        if (node.hardware, node.hardware_overbooked, node.reserved_hardware) != hardware_before:
            change = min(change, Change.HARDWARE)
        self._fleet.write(node, change)

    def _is_out_of_order(self, key: NodeKey, new: list[Charge]) -> bool:
        """Whether fitting the new guests last could give other cells than `_fitting_order` does."""
        if not (fitted := [charge for charge in new if charge.usage.hardware]):
            return False
        first = min(fitted, key=_fitting_order)
        return any(
            (other.usage.hardware, other.is_reserved) != (first.usage.hardware, first.is_reserved)
            for other in self._by_node[key]
            if other.usage.hardware and _fitting_order(other) > _fitting_order(first)
        )

    def _charge(self, node: HostState, charges: Iterable[Charge]) -> None:
        for charge in charges:
            if charge.counts_resources:
                node.charge_resources(charge)
            if not charge.counts_instance:
                continue
            self._fleet.charge_instance(node, charge)
            if demand := charge.usage.hardware:
                fitted = consume(node.hardware, demand, node.fit_rules)
                node.charge_hardware(demand, fitted, charge.is_reserved)


def is_report_older(node: HostState, report_timestamp: float | None, decided_at: float) -> bool:
    """Whether our report of the node is older than the one that some worker's decision went by."""
    ours = node.report.timestamp
    if ours is None or report_timestamp is None:
        return node.reported_at < decided_at and ours is report_timestamp
    return ours < report_timestamp


def _needs_recount(node: HostState, gone: list[Charge], new: list[Charge]) -> bool:
    """Whether the node must be recounted from its report, and not just adjusted.

    Plain amounts can be added, and those of reserved room subtracted. A NUMA fit cannot be undone,
    and a spare's type depends on all of its charges.
    """
    if gone and (node.spare or any(x.usage.hardware or not x.is_reserved for x in gone)):
        return True
    return any(charge.usage.host_type != node.host_type for charge in new)


def _fitting_order(charge: Charge) -> tuple[bool, int, float, str]:
    """Every worker fits NUMA guests in this order. Reserved room comes after any instance."""
    return charge.is_reserved, charge.fitting_turn, charge.since, charge.occupant
