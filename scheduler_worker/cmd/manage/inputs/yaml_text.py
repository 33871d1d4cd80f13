"""YAML, with each value left as the text that was typed."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from scheduler_worker.cmd.manage.inputs.cells import each_once

# A line at the margin that is no comment, marker, member of a list or key.
_FOREIGN_LINE = re.compile(r"^(?![\s#]|---|\.\.\.|-\s|[^\n,;|\t{]+:(\s|\Z)).", re.MULTILINE)
_KEY = re.compile(r"^[^#\n]*:(\s|\Z)", re.MULTILINE)


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Leaves values as typed, or 010 would be eight, and a member named `no` false."""

    yaml_implicit_resolvers = {
        first: [each for each in resolvers if each[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        each_once([(str(key.value), value) for key, value in node.value])
        return super().construct_mapping(node, deep)


# A value with one of these tags stays text too. PyYAML would crash on one that does not fit it.
for _tag in "bool", "int", "float", "timestamp":
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_yaml_str)


def is_yaml(text: str) -> bool:
    """As against a table, whose title may look like a key too, but whose header does not."""
    return bool(_KEY.search(text)) and not _FOREIGN_LINE.search(text)


def load(text: str) -> Any:
    return yaml.load(text, _Loader)


def members(text: str) -> Iterator[tuple[int, Callable[[], Any]]]:
    """The line of each document, or of each member if it is a list, and what loads it."""
    loader = _Loader(text)
    while loader.check_node():
        document = loader.get_node()
        for node in document.value if isinstance(document, yaml.SequenceNode) else [document]:
            yield node.start_mark.line + 1, functools.partial(loader.construct_document, node)
