"""The calls for holds."""

import collections
import os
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
from scheduler_worker.model.holds import HARD_POLICIES, HOLD_HINT, NEVER, Hold, Member, StackRule
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.value import Identifier, Name, Value
from scheduler_worker.service.api.nova_api import Context
from scheduler_worker.service.api.paging import read_page, within_message_limit
from scheduler_worker.service.holds import Holds, Json

_PAGE_SIZE = 100


class _Member(Value, frozen=True):
    name: Name
    spec_obj: dict[str, Any]
    count: Annotated[int, msgspec.Meta(ge=1, le=limits.MAX_INSTANCES_PER_REQUEST)] = 1


class _Hold(Value, frozen=True):
    name: Name
    members: Annotated[list[_Member], msgspec.Meta(min_length=1, max_length=limits.MAX_STACK_PARTS)]
    rules: Annotated[tuple[StackRule, ...], msgspec.Meta(max_length=limits.MAX_STACK_PARTS)] = ()
    project_id: Identifier | None = None
    until: Annotated[float, msgspec.Meta(le=NEVER)] = NEVER
    open: bool = False
    dry_run: bool = False


class HoldsApi:
    target = Target(namespace="worker", version="1.1")

    def __init__(self, holds: Holds, reader: RequestReader) -> None:
        self._holds = holds
        self._reader = reader

    def create_hold(self, context: Context, **arguments: Any) -> Json:
        if size_as_json(arguments, "hold") > limits.MAX_HOLD_BYTES:
            raise InvalidRequest(f"hold: is over the limit of {limits.MAX_HOLD_BYTES} bytes")
        given = parse_object(arguments, _Hold, "")
        members = tuple(self._member(each, given.project_id) for each in given.members)
        id, project_id = os.urandom(8).hex(), given.project_id or None
        hold = Hold(id, given.name, members, given.rules, project_id, given.until, given.open)
        _check(hold)
        return self._holds.create(hold, given.dry_run)

    def delete_hold(self, context: Context, name: Any) -> None:
        self._holds.delete(parse(name, str, "name"))

    def show_hold(self, context: Context, name: Any) -> Json:
        return self._holds.show(parse(name, str, "name"))

    def list_holds(
        self, context: Context, marker: Any = None, limit: Any = None, detail: bool = False
    ) -> list[Json]:
        """With `detail`, as the ledger has them."""
        page = read_page(marker, limit, _PAGE_SIZE)
        rows = plain(self._holds.stored_page(*page)) if detail else self._holds.page(*page)
        for row in rows:
            row.pop("slots", None)
            row["marker"] = row["name"]
        return within_message_limit(rows)

    def _member(self, given: _Member, project_id: str | None) -> Member:
        try:
            request = self._reader.read(given.spec_obj, [given.name])
            if HOLD_HINT in request.hints or request.is_rebuild:
                raise InvalidRequest("can be no rebuild, and can name no hold")
        except InvalidRequest as fault:
            raise InvalidRequest(f"member {given.name!r}: {fault}") from None
        request = replace(request, project_id=project_id or request.project_id)
        return Member(given.name, given.count, request)


def _check(hold: Hold) -> None:
    names = collections.Counter(member.name for member in hold.members)
    if twice := [name for name, count in names.items() if count > 1]:
        raise InvalidRequest(f"members: {twice[0]!r} is named twice")
    if unknown := [name for rule in hold.rules for name in rule.members if name not in names]:
        raise InvalidRequest(f"rules: no member is named {unknown[0]!r}")
    if odd := [rule.policy for rule in hold.rules if rule.policy not in HARD_POLICIES]:
        raise InvalidRequest(f"rules: policy must be {' or '.join(HARD_POLICIES)}, not {odd[0]!r}")
    if not hold.is_plain and hold.size > limits.MAX_STACK_INSTANCES:
        raise InvalidRequest(f"A stack may have {limits.MAX_STACK_INSTANCES} instances at most.")
    if hold.is_open and not hold.project_id:
        raise InvalidRequest("An open hold needs a project.")
