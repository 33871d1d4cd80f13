"""The calls for holds."""

import collections
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace
from oslo_messaging import Target

from scheduler_worker.bus.wire.listing import plain
from scheduler_worker.bus.wire.objects import parse_object
from scheduler_worker.bus.wire.plain_json import size_as_json
from scheduler_worker.bus.wire.request import RequestReader
from scheduler_worker.model import limits
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.groups import Group
from scheduler_worker.model.holds import HOLD_HINT, NEVER, Hold, Member, StackRule
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.policies import NOVAS_HARD_POLICIES, Policy
from scheduler_worker.model.value import Identifier, Name, Value
from scheduler_worker.planning.holds.booking import new_id
from scheduler_worker.service.api.nova_api import Context
from scheduler_worker.service.api.paging import read_page, within_message_limit
from scheduler_worker.service.holds.describing import Json
from scheduler_worker.service.holds.operations import Holds

_PAGE_SIZE = 100

_Count = Annotated[int, msgspec.Meta(ge=1, le=limits.MAX_INSTANCES_PER_REQUEST)]
_End = Annotated[float, msgspec.Meta(le=NEVER)]


class _Member(Value, frozen=True):
    name: Name
    spec_obj: dict[str, Any]
    count: _Count = 1


class _Rule(Value, frozen=True, forbid_unknown_fields=True):
    members: Annotated[tuple[Name, ...], msgspec.Meta(min_length=1)]
    policy: Name
    scope: Name | None = None
    max_server_per_host: Annotated[int, msgspec.Meta(ge=1, le=2**31)] = 1


class _Hold(Value, frozen=True):
    name: Name
    members: Annotated[list[_Member], msgspec.Meta(min_length=1, max_length=limits.MAX_STACK_PARTS)]
    rules: Annotated[tuple[_Rule, ...], msgspec.Meta(max_length=limits.MAX_STACK_PARTS)] = ()
    project_id: Identifier | None = None
    until: _End = NEVER
    open: bool = False
    dry_run: bool = False


class _Change(Value, frozen=True, forbid_unknown_fields=True):
    name: Name
    until: _End | None = None
    count: _Count | None = None


class HoldsApi:
    target = Target(namespace="worker", version="1.3")

    def __init__(self, holds: Holds, reader: RequestReader) -> None:
        self._holds = holds
        self._reader = reader

    def create_hold(self, context: Context, **arguments: Any) -> Json:
        if size_as_json(arguments, "hold") > limits.MAX_HOLD_BYTES:
            raise InvalidRequest(f"hold: is over the limit of {limits.MAX_HOLD_BYTES} bytes")
        given = parse_object(arguments, _Hold, "")
        hold = Hold(
            new_id(),
            given.name,
            tuple(self._member(each, given.project_id) for each in given.members),
            tuple(map(_rule, given.rules)),
            given.project_id or None,
            given.until,
            given.open,
            is_stack=len(given.members) > 1 or bool(given.rules),
        )
        _check(hold)
        return self._holds.create(hold, given.dry_run)

    def set_hold(self, context: Context, **arguments: Any) -> Json:
        given = parse_object(arguments, _Change, "")
        if given.until is None and given.count is None:
            raise InvalidRequest("Give a new end for the hold, a new count, or both.")
        return self._holds.change(given.name, given.until, given.count)

    def delete_hold(self, context: Context, name: Any) -> None:
        self._holds.delete(parse(name, str, "name"))

    def show_hold(self, context: Context, name: Any) -> Json:
        return self._holds.show(parse(name, str, "name"))

    def list_holds(
        self, context: Context, marker: Any = None, limit: Any = None, detail: bool = False
    ) -> list[Json]:
        """With `detail`, as the ledger has them."""
        page = self._holds.page(*read_page(marker, limit, _PAGE_SIZE))
        rows = plain(self._holds.redacted(page)) if detail else self._holds.summaries(page)
        return within_message_limit([row | {"marker": row["name"]} for row in rows])

    def _member(self, given: _Member, project_id: str | None) -> Member:
        try:
            request = self._reader.read(given.spec_obj, [given.name])
            if HOLD_HINT in request.hints or request.is_rebuild:
                raise InvalidRequest("can be no rebuild, and can name no hold")
            if request.group and request.group.max_server_per_host < 1:
                raise InvalidRequest("instance_group.max_server_per_host: must be at least 1")
        except InvalidRequest as fault:
            raise InvalidRequest(f"member {given.name!r}: {fault}") from None
        spec = replace(request.spec, project_id=project_id or request.project_id)
        return Member(given.name, given.count, spec)


def _rule(given: _Rule) -> StackRule:
    if given.policy not in NOVAS_HARD_POLICIES:
        choices = " or ".join(NOVAS_HARD_POLICIES)
        raise InvalidRequest(f"rules: policy must be {choices}, not {given.policy!r}")
    scope = "" if given.scope == "host" else given.scope or ""
    group = Group(new_id(), Policy(given.policy), scope, given.max_server_per_host, "stack_rule")
    return StackRule(given.members, group)


def _check(hold: Hold) -> None:
    names = collections.Counter(member.name for member in hold.members)
    if twice := [name for name, count in names.items() if count > 1]:
        raise InvalidRequest(f"members: {twice[0]!r} is named twice")
    if unknown := [name for rule in hold.rules for name in rule.members if name not in names]:
        raise InvalidRequest(f"rules: no member is named {unknown[0]!r}")
    if hold.is_stack and hold.size > limits.MAX_STACK_INSTANCES:
        raise InvalidRequest(f"A stack may have {limits.MAX_STACK_INSTANCES} instances at most.")
    if hold.is_open and not hold.project_id:
        raise InvalidRequest("An open hold needs a project.")
