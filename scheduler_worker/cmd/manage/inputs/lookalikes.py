"""Warns of zones, labels and groups whose names differ only by what looks like a typo.

To a worker, `east` and `East` are two zones, and so they are to a replay or a plan. Somebody who
types a file seldom means that.
"""

import logging
import unicodedata
from collections.abc import Iterable, Iterator

from scheduler_worker.state.snapshot import Snapshot

LOG = logging.getLogger(__name__)

# A name is a field, such as `rack` or `group`, and one of its values.
Name = tuple[str, str]


def names_in(fleet: Snapshot) -> Iterator[Name]:
    for node in fleet.nodes:
        yield from ((key.lower(), value) for key, value in node.report.facts.labels.items())
        instances = (node.report.instances or {}).values()
        yield from (("group", each.group.id) for each in instances if each.group)


def warn_of(names: Iterable[Name], checked: Iterable[Name] = ()) -> None:
    """Compares the names with each other, and with those that were `checked` before."""
    first: dict[Name, str] = {}
    known = dict.fromkeys(checked)
    for field, name in known | dict.fromkeys(names):
        folded = unicodedata.normalize("NFKC", name).casefold().strip(" .")
        other = first.setdefault((field, folded), name)
        if other != name and (field, name) not in known:
            LOG.warning("%s: %a and %a look alike, but count as two", field, other, name)
