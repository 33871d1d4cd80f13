"""What a command would have to know of some hosts, and does not. Ask before the first move."""

from collections.abc import Iterable, Iterator

from scheduler_worker.planning.moves.guests import why_unlisted
from scheduler_worker.planning.moves.moving import Mover
from scheduler_worker.plugin import HostState

# A fleet may have thousands of hosts that all lack the same.
_HOSTS_NAMED = 5


def unknown_instances(mover: Mover, nodes: Iterable[HostState]) -> list[str]:
    """Sentences that say of which nodes it is not known what instances they run, and why."""
    nodes = list(nodes)
    stale = (node for node in nodes if mover.outages.get(node) == "stale")
    sentences = [*_naming(stale, "There is no recent news of {}, so what runs there is not known.")]
    signs = sorted(set(filter(None, map(why_unlisted, nodes))))
    sentences += (f"{sign}." for sign in signs[:_HOSTS_NAMED])
    if signs[_HOSTS_NAMED:]:
        sentences.append(f"Of {len(signs)} hosts in all, it is not known which instances they run.")
    return sentences


def unknown_requests(mover: Mover, nodes: Iterable[HostState]) -> list[str]:
    """The same, and a sentence for the nodes that name an instance but do not describe it."""

    def has_undescribed(node: HostState) -> bool:
        # Most have been read with their report, and reading them all again would take long.
        unread = (uuid for uuid, x in node.listed.items() if not (x.shape and x.shape.spec))
        return not all(mover.guests.get(uuid, node).is_known for uuid in unread)

    nodes = list(nodes)
    sentence = "Some instances on {} have no `request` that gives their size."
    return [*unknown_instances(mover, nodes), *_naming(filter(has_undescribed, nodes), sentence)]


def _naming(nodes: Iterable[HostState], sentence: str) -> Iterator[str]:
    if hosts := sorted({node.host for node in nodes}):
        others = len(hosts) - _HOSTS_NAMED
        rest = f" and {others} more" if others > 0 else ""
        yield sentence.format(", ".join(hosts[:_HOSTS_NAMED]) + rest)
