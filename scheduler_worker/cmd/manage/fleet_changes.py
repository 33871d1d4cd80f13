"""Changes a snapshot as the what-if flags of `fleet_flags.py` say."""

import functools
import logging
from collections.abc import Sequence

import numpy as np
from oslo_config import cfg

from scheduler_worker.bus.wire.instances import spec_of
from scheduler_worker.cmd.manage.base import Arguments
from scheduler_worker.engine.filters.spelling import did_you_mean, suggest
from scheduler_worker.engine.filters.where import Conditions, hint_of_key, metadata_key, nodes_where
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.options import is_set
from scheduler_worker.model.report import HostReport
from scheduler_worker.model.text import counted
from scheduler_worker.planning import what_if
from scheduler_worker.planning.new_host import empty_copy
from scheduler_worker.planning.what_if import RATIO_NAMES
from scheduler_worker.plugin import HostState
from scheduler_worker.service.configuration import cache_settings, request_reader
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.snapshot import Snapshot

LOG = logging.getLogger(__name__)


def apply(
    fleet: Snapshot, args: Arguments, *confs: cfg.ConfigOpts, as_it_is: Fleet | None = None
) -> Snapshot:
    """Returns the fleet as the flags change it. Give `as_it_is` if it has been restored already.

    It also warns if one of the `confs` sets an allocation ratio that the hosts' own ratios
    overrule.
    """
    if len(args.add_hosts) != len(args.like):
        raise InvalidRequest("Give --add-hosts N and --like HOST together.")
    if args.into and not args.like:
        raise InvalidRequest("--into is for new hosts, so give --add-hosts N and --like HOST too.")
    ratios = dict(args.ratio)
    for resource in RATIO_NAMES:
        if resource not in ratios:
            _warn_if_overruled(resource, [node.report for node in fleet.nodes], confs)
    if args.like or args.without:
        # Names are looked up in the fleet as it is, so a host can be replaced by its own copies.
        as_it_is = as_it_is or fleet.restore(cache_settings(confs[0])).fleet
        place = _place(as_it_is, args.into)
        for count, name in zip(args.add_hosts, args.like, strict=True):
            model = _model(as_it_is, name)
            fleet = what_if.with_copies(fleet, model, _emptied(model, confs[0]), count, place)
        gone = {node for each in args.without for node in _to_leave_out(as_it_is, each)}
        fleet = what_if.without_nodes(fleet, {node.key for node in gone})
        if not fleet.nodes:
            raise InvalidRequest("--without leaves no host.")
        _warn_of_what_is_on(gone)
    return what_if.with_ratios(fleet, ratios) if ratios else fleet


def nodes_of_host(fleet: Fleet, name: str) -> Sequence[HostState]:
    """Returns the nodes of a host, or the node of this name. Raises InvalidRequest."""
    if nodes := fleet.nodes_of(name) or fleet.named(name):
        return nodes
    hint = did_you_mean(suggest([name], {node.host for node in fleet.nodes}))
    raise InvalidRequest(f"No host is named {name!r}.{hint}")


def _place(fleet: Fleet, into: Conditions) -> dict[str, str]:
    place = {metadata_key(fleet, key): value for key, value in into}
    for key, value in place.items():
        if not value.strip():
            raise InvalidRequest(f"--into: {key} needs a value.")
        if not fleet.has_scope(key):
            raise InvalidRequest(f"--into: no host has the key {key!r}.{hint_of_key(fleet, key)}")
    return place


def _model(fleet: Fleet, name: str) -> HostState:
    first, *others = nodes_of_host(fleet, name)
    if others:
        raise InvalidRequest(f"--like: {name} has several nodes. Name one, as in {first.nodename}.")
    return first


def _emptied(model: HostState, conf: cfg.ConfigOpts) -> HostReport:
    empty = empty_copy(model, functools.partial(spec_of, reader=request_reader(conf)))
    if empty.hardware.pools and model.num_instances:
        LOG.warning(
            "%s reports only the PCI devices that are free. Each copy is given %d, so name an "
            "empty host if it has more.",
            *(model.host, sum(pool.count for pool in empty.hardware.pools)),
        )
    return empty


def _to_leave_out(fleet: Fleet, given: str) -> Sequence[HostState]:
    key, equals, value = given.partition("=")
    if not (equals or fleet.named(given)):
        for key in sorted(fleet.metadata_keys()):
            if any(given in node.metadata_values(key) for node in fleet.nodes):
                raise InvalidRequest(f"No host is named {given!r}. Did you mean {key}={given}?")
    if not equals or fleet.named(given):
        return nodes_of_host(fleet, given)
    return [fleet.nodes[row] for row in np.flatnonzero(nodes_where(fleet, [(key, value)]))]


def _warn_of_what_is_on(gone: set[HostState]) -> None:
    slots = sum(node.reserved_count for node in gone)
    instances = sum(max(node.num_instances, node.instance_count) for node in gone) - slots
    counts = (instances, "instance"), (slots, "held slot")
    if lost := " and ".join(counted(*each) for each in counts if each[0]):
        LOG.warning(
            "--without also leaves out %s. `plan drain` tells whether they could move.", lost
        )


def _warn_if_overruled(
    resource: str, reports: Sequence[HostReport], confs: Sequence[cfg.ConfigOpts]
) -> None:
    name = RATIO_NAMES[resource]
    if not any(conf[name] and is_set(conf, None, name) for conf in confs):
        return
    own = [_own_ratio(report, resource) for report in reports]
    for ratio in sorted({getattr(cache_settings(conf), name) for conf in confs}):
        if count := sum(each not in (None, ratio) for each in own):
            LOG.warning(
                "%s = %g does not apply to %d of %d hosts, as a host's own ratio wins. "
                "To override those, give --ratio %s=%g.",
                *(name, ratio, count, len(reports), resource, ratio),
            )


def _own_ratio(report: HostReport, resource: str) -> float | None:
    inventory = report.inventories.get(resource)
    flat: float | None = getattr(report.usage, RATIO_NAMES[resource])
    return (inventory and inventory.allocation_ratio) or flat or None
