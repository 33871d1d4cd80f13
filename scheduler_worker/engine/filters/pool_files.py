"""Reads the JSON files that `[dynamic_aggregates]` names: host types and placement rules."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from scheduler_worker.model.errors import ConfigError
from scheduler_worker.model.host_types import Profiles, read_profiles
from scheduler_worker.model.rules import NamedRule

T = TypeVar("T")

_KEYWORD_FIELDS = ("type", "level", "app_scope", "status")


def read_host_types(path: str | None) -> dict[str, Profiles]:
    """Return the host types by host name. A ConfigError names each entry and field at fault."""
    if not path:
        return {}
    hosts = _load(path, dict[str, Any])
    labelled = ((f"host {host!r}", types) for host, types in hosts.items())
    return dict(zip(hosts, _read_each(path, labelled, _host_profiles), strict=True))


def read_rules(path: str | None) -> dict[str, NamedRule]:
    """Return the rules by name. A ConfigError names each entry and field at fault."""
    if not path:
        return {}
    labelled = (
        (f"rule {number}" + (f" ({entry['name']!r})" if "name" in entry else ""), entry)
        for number, entry in enumerate(_load(path, list[dict[str, Any]]), 1)
    )
    rules = _read_each(path, labelled, _rule)
    if twice := _repeated(rule.name for rule in rules):
        raise ConfigError(*(f"{path}: two rules have the name {name!r}" for name in twice))
    return {rule.name: rule for rule in rules}


def _host_profiles(types: Any) -> Profiles:
    return read_profiles(msgspec.convert(types, dict[str, Any]))


def _rule(entry: dict[str, Any]) -> NamedRule:
    fields = {key.lower(): value for key, value in entry.items() if value is not None}
    for key in _KEYWORD_FIELDS:
        if isinstance(fields.get(key), str):
            fields[key] = fields[key].strip().lower()
    return msgspec.convert(fields, NamedRule)


def _load(path: str, kind: type[T]) -> T:
    try:
        content = json.loads(Path(path).expanduser().read_bytes(), object_pairs_hook=_object)
        return msgspec.convert(content, kind)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}: not valid JSON: {error}") from None
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key. JSON would let the last one win, and hide a copy-and-paste slip."""
    if twice := _repeated(key for key, _ in pairs):
        raise ValueError(f"the key {twice[0]!r} is given twice")
    return dict(pairs)


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _read_each(path: str, entries: Iterable[tuple[str, Any]], read: Callable[[Any], T]) -> list[T]:
    """Read every entry, and report all the faults together in one ConfigError."""
    values, faults = [], []
    for label, entry in entries:
        try:
            values.append(read(entry))
        except (ValueError, msgspec.ValidationError) as error:
            faults.append(f"{path}: {label}: {error}")
    if faults:
        raise ConfigError(*faults)
    return values
