"""Packs the hosts for the page's script. What many hosts share is written only once."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from scheduler_worker.cmd.manage.flavors import name_of
from scheduler_worker.cmd.manage.hosts import is_overfull
from scheduler_worker.cmd.manage.narration import other_nodename
from scheduler_worker.cmd.manage.report.survey import Json, Survey
from scheduler_worker.model.report import Shape
from scheduler_worker.model.text import abridged
from scheduler_worker.plugin import HostState

# If listing the instances would take more than this, the page only counts them by size.
_INSTANCES_BYTES = 2_000_000
_LONGEST_TEXT = 300


class _Words(dict[str, int]):
    """Gives each distinct text a number."""

    def __missing__(self, text: str) -> int:
        self[text] = len(self)
        return self[text]


def packed(survey: Survey) -> Json:
    """`templates/report.js` unpacks this, in `unpack`."""
    words, names = _Words(), defaultdict[Shape | None, str](lambda: "of unknown size")
    names |= {shape: name_of(spec.flavor) for shape, spec in survey.specs.items() if spec}
    listed = (each for node in survey.nodes for each in node.listed.items())
    size = sum(len(uuid) + len(ascii(each.name)) + len('["",,1]') for uuid, each in listed)
    lists_instances = size <= _INSTANCES_BYTES
    hosts = [
        _host(node, row, words, names, lists_instances)
        for node, row in zip(survey.nodes, survey.rows, strict=True)
    ]
    return {
        "hosts": hosts,
        "words": [_text(each) for each in words],
        "listsInstances": lists_instances,
        "hotPercent": survey.hot_percent,
        "scope": _text(survey.survival.scope),
        "atRisk": [_text(each.domain) for each in survey.survival.losses],
    }


def _host(
    node: HostState,
    row: Json,
    words: _Words,
    names: Mapping[Shape | None, str],
    lists_instances: bool,
) -> list[Any]:
    metadata = {key: ",".join(sorted(node.metadata_values(key))) for key in node.metadata_keys()}
    free_devices = sum(pool.count for pool in node.hardware.pools)
    tags = [
        *(f"{key}={value}" for key, value in sorted(metadata.items())),
        *(f"aggregate={name}" for name in sorted(each.name for each in node.aggregates)),
        *([f"free PCI devices={free_devices}"] if node.hardware.pools else ()),
        *(["hot=yes"] if row["is_hot"] else ()),
        *(["overfull=yes"] if is_overfull(row) else ()),
    ]
    resources = [
        [words[name], round(each["used"]), round(each["limit"]), *_kept(row, name)]
        for name, each in row["resources"].items()
        if each["limit"]
    ]
    sizes = {uuid: words[names[each.shape]] for uuid, each in node.listed.items()}
    return [
        _text(node.host),
        _text(other_nodename(node.host, node.nodename) or ""),
        *(words[each] for each in (row["state"], row["why_not_up"] or "")),
        *(words[",".join(row[key])] for key in ("zones", "racks")),
        row["instances"],
        row["load"],
        resources,
        [words[each] for each in tags],
        Counter(sizes.values()).most_common(),
        [[_text(x), _text(node.listed[x].name or ""), sizes[x]] for x in sizes if lists_instances],
    ]


def _kept(row: Json, resource: str) -> list[int]:
    """The held and the reserved amount. Most nodes have neither, and then nothing is written."""
    amounts = [row[key].get(resource, 0) for key in ("held_resources", "reserved")]
    return amounts if any(amounts) else []


def _text(text: str) -> str:
    return abridged(text, _LONGEST_TEXT)
