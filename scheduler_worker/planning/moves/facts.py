"""Sentences about hosts, for the operator: above all, which facts a snapshot lacks.

Ask for those before the first move changes the draft.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from scheduler_worker.model.text import some_of
from scheduler_worker.planning.moves.guests import why_unlisted
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.plugin import Column, HostState

# Thousands of hosts may lack the same fact, so only this many are named.
_HOSTS_NAMED = 5


def unknown_instances(mover: Mover, nodes: Iterable[HostState]) -> list[str]:
    """Returns sentences that name the nodes whose instances are not all known, and say why."""
    nodes = list(nodes)
    stale = (node for node in nodes if mover.outages.get(node) == "stale")
    sentence = "There is no recent news of {}, so what runs there is not known."
    return [*_with_host_names(stale, sentence), *unlisted_instances(nodes)]


def unlisted_instances(nodes: Iterable[HostState]) -> list[str]:
    """Returns sentences that name the nodes whose last report did not list all that they ran."""
    reasons = sorted(set(filter(None, map(why_unlisted, nodes))))
    sentences = [f"{reason}." for reason in reasons[:_HOSTS_NAMED]]
    if reasons[_HOSTS_NAMED:]:
        sentences.append(
            f"Of {len(reasons)} hosts in all, it is not known which instances they run."
        )
    return sentences


def unknown_requests(mover: Mover, nodes: Iterable[HostState]) -> list[str]:
    """Returns `unknown_instances`, and a sentence on the nodes with instances of unknown size."""

    def has_undescribed(node: HostState) -> bool:
        # Most instances were parsed with their report, and parsing them all again would be slow.
        unread = (uuid for uuid, x in node.listed.items() if not (x.shape and x.shape.spec))
        return not all(mover.guests.get(uuid, node).is_known for uuid in unread)

    nodes = list(nodes)
    sentence = "Some instances on {} have no `request` that gives their size."
    return [
        *unknown_instances(mover, nodes),
        *_with_host_names(filter(has_undescribed, nodes), sentence),
    ]


def unknown_load(mover: Mover, nodes: Iterable[HostState]) -> list[str]:
    """Returns a sentence on the nodes that could be hot, but whose load is not known."""
    unknown = (
        node for node in nodes if not mover.has_known_load[node.row] or node in mover.outages
    )
    sharing = (x for x in unknown if not (x.is_bare_metal or (x.has_pcpu and not x.vcpus_total)))
    advice = "Behind Nova it comes from [load] prometheus_url, and `status` shows if that fails."
    return list(_with_host_names(sharing, f"The load of {{}} is not known. {advice}"))


def made_hot(mover: Mover, loads_before: Column) -> list[str]:
    """Returns a sentence on the nodes that the moves have made hot, or hotter."""
    fleet, settings = mover.fleet, mover.fleet.settings.load
    after = fleet.loads.expected
    rows = np.flatnonzero((after > np.maximum(loads_before, settings.hot)) & mover.knows_load)
    sentence = f"These moves leave {{}} hot, at up to {after[rows].max(initial=0):.0%} CPU."
    return list(_with_host_names((fleet.nodes[row] for row in rows), sentence))


def _with_host_names(nodes: Iterable[HostState], sentence: str) -> Iterator[str]:
    if hosts := sorted({node.host for node in nodes}):
        yield sentence.format(some_of(hosts, _HOSTS_NAMED))
