"""Reads YAML, but leaves each value as the text that was typed."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from scheduler_worker.cmd.manage.inputs.cells import unique_keys

# This matches an unindented line that is not a comment, a document marker, a list item or a key.
_NON_YAML_LINE = re.compile(r"^(?![\s#]|---|\.\.\.|-\s|[^\n,;|\t{]+:(\s|\Z)).", re.MULTILINE)
_KEY = re.compile(r"^[^#\n]*:(\s|\Z)", re.MULTILINE)


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Keeps scalars as text.

    Otherwise 010 would be eight, and a member named `no` would be false.
    """

    yaml_implicit_resolvers = {
        first: [each for each in resolvers if each[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        unique_keys([(str(key.value), value) for key, value in node.value])
        return super().construct_mapping(node, deep)


# A value with an explicit tag stays text too, as PyYAML crashes on one that does not fit its tag.
for _tag in "bool", "int", "float", "timestamp":
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_yaml_str)


def is_yaml(text: str) -> bool:
    """Tells YAML from a table.

    A table's title may look like a YAML key, but its header does not.
    """
    return bool(_KEY.search(text)) and not _NON_YAML_LINE.search(text)


def load(text: str) -> Any:
    return yaml.load(text, _Loader)


def members(text: str) -> Iterator[tuple[int, Callable[[], Any]]]:
    """Yields a line number and a loading function for each document, or each item of a list."""
    loader = _Loader(text)
    while loader.check_node():
        document = loader.get_node()
        for node in document.value if isinstance(document, yaml.SequenceNode) else [document]:
            yield node.start_mark.line + 1, functools.partial(loader.construct_document, node)
