"""Reads a stack file, in YAML or JSON, into the members and rules that the client takes."""

import contextlib
import json
from typing import Any

import yaml

from scheduler_worker.bus.wire.objects import parse_object, text
from scheduler_worker.cmd.manage.inputs import cells, tables, yaml_text
from scheduler_worker.cmd.manage.inputs.requests import policy_named, read_fields, to_keywords
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.value import Value


class _Stack(Value, frozen=True, forbid_unknown_fields=True):
    members: list[dict[str, Any]]
    rules: list[dict[str, Any]] = []


def read_stack(path: str) -> dict[str, Any]:
    content = tables.read_text(path)
    try:
        stack = parse_object(_load(content), _Stack, "")
        members = [_member(given, at) for at, given in enumerate(stack.members, 1)]
        return {"members": members, "rules": list(map(_rule, stack.rules))}
    except (InvalidRequest, yaml.YAMLError, ValueError, RecursionError) as fault:
        raise InvalidRequest(f"{path}: {' '.join(str(fault).split())}") from None


def _load(content: str) -> Any:
    # JSON is tried first, because it may have tabs, which YAML does not allow.
    with contextlib.suppress(ValueError):
        return json.loads(content, object_pairs_hook=cells.unique_keys)
    return yaml_text.load(content)


def _member(given: dict[str, Any], position: int) -> dict[str, Any]:
    try:
        fields = read_fields({name: value for name, value in given.items() if value is not None})
        if "name" not in fields:
            raise InvalidRequest("name: is missing")
        return {"name": fields["name"], **to_keywords(fields)}
    except InvalidRequest as fault:
        raise InvalidRequest(f"member {position}: {fault}") from None


def _rule(given: dict[str, Any]) -> dict[str, Any]:
    members = given.get("members", [])
    names = map(text, members) if isinstance(members, list) else cells.words("members", members)
    return given | {"members": list(names), "policy": policy_named(text(given.get("policy")))}
