"""scheduler-manage select, explain and capacity"""

import argparse
from collections.abc import Iterator
from typing import Any

from scheduler_worker.client import InvalidRequest, Request
from scheduler_worker.cmd.manage.base import Arguments, Listing, Row, Showing, key_value
from scheduler_worker.cmd.manage.inputs.requests import (
    POLICIES,
    missing_size,
    read_request_file,
    to_keywords,
)
from scheduler_worker.cmd.manage.narration import narrate
from scheduler_worker.cmd.manage.workers import DECISION_SECONDS, connect

_NUMBER: dict[str, Any] = {"type": int, "metavar": "N"}
_PAIRS: dict[str, Any] = {"type": key_value, "action": "append", "metavar": "KEY=VALUE"}
# A flag, the field of a request file that it stands for, and its help.
_REQUEST_FLAGS: tuple[tuple[str, str, str, dict[str, Any]], ...] = (
    ("--vcpus", "vcpus", "vCPUs of each instance.", _NUMBER),
    ("--ram", "memory_mb", "Memory in MB.", _NUMBER),
    ("--disk", "root_gb", "Root disk in GB.", _NUMBER),
    ("--ephemeral", "ephemeral_gb", "Ephemeral disk in GB.", _NUMBER),
    ("--swap", "swap", "Swap in MB.", _NUMBER),
    ("--property", "extra_specs", "An extra spec of the flavor.", _PAIRS),
    ("--image-property", "image_properties", "A property of the image.", _PAIRS),
    ("--boot-from-volume", "is_bfv", "Charge no root disk.", {"action": "store_true"}),
    ("--count", "count", "How many instances, all or none.", _NUMBER),
    ("--instance", "instance_uuids", "An instance.", {"action": "append", "metavar": "UUID"}),
    ("--availability-zone", "availability_zone", "Only this zone.", {"metavar": "ZONE"}),
    ("--project", "project_id", "The project's id.", {"metavar": "ID"}),
    ("--hint", "hints", "A scheduler hint.", _PAIRS),
    ("--group", "group", "A server group. Without it, --policy makes one.", {"metavar": "ID"}),
    ("--policy", "policy", f"Such as {', '.join(POLICIES)}.", {}),
    ("--scope", "scope", "Widen the policy to this metadata, such as rack.", {"metavar": "KEY"}),
    ("--max-per-host", "max_server_per_host", "Under anti-affinity.", _NUMBER),
    ("--member", "members", "A member of the group.", {"action": "append", "metavar": "UUID"}),
    ("--force-host", "force_hosts", "Only this host.", {"action": "append", "metavar": "HOST"}),
    ("--ignore-host", "ignore_hosts", "Not this host.", {"action": "append", "metavar": "HOST"}),
)


def _add_request_flags(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("the request")
    flags.add_argument(
        "--request", metavar="FILE", help="A JSON file, or - for standard input. Flags override it."
    )
    for flag, field, text, details in _REQUEST_FLAGS:
        flags.add_argument(flag, dest=field, default=None, help=text, **details)


def _flagged(args: Arguments) -> dict[str, Any]:
    given = {field: getattr(args, field) for _, field, _, _ in _REQUEST_FLAGS}
    return {field: value for field, value in given.items() if value is not None}


def _request(args: Arguments) -> Request:
    fields = read_request_file(args.request) if args.request else {}
    flagged = _flagged(args)
    for name in flagged.keys() & {"extra_specs", "image_properties"}:
        flagged[name] = fields.get(name, {}) | dict(flagged[name])
    if pairs := flagged.get("hints"):
        flagged["hints"] = fields.get("hints", {}) | {
            name: [value for key, value in pairs if key == name] for name, _ in pairs
        }
    if "count" in flagged:
        fields.pop("instance_uuids", None)
    fields |= flagged
    if missing := missing_size(fields):
        raise InvalidRequest(
            f"{args.request or 'The request'} has no {missing[0]}: "
            "give --vcpus and --ram, or a --request file with both."
        )
    return to_keywords(fields)


class Select(Listing):
    """Choose hosts and claim them, as a conductor does. `claim release` gives them back."""

    columns = ("instance_uuid", "host", "nodename", "availability_zone", "alternates")

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        _add_request_flags(parser)

    def rows(self, args: Arguments) -> Iterator[Row]:
        request = _request(args)
        with connect(self.app, DECISION_SECONDS) as workers:
            selections = workers.select(**request)
        for selection in selections:
            alternates = [other.host for other in selection.alternates]
            yield vars(selection) | {"nodename": selection.node, "alternates": alternates}


class Explain(Showing):
    """Say where a request would go and why, or why it cannot be placed. Claims nothing."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--host", help="Also say why this host is refused, or loses.")
        parser.add_argument(
            "--refused",
            metavar="ID",
            help="In place of a request: the instance UUID or request id of a recent refusal.",
        )
        _add_request_flags(parser)

    def run(self, parsed_args: Arguments) -> int:
        if parsed_args.formatter != "table" or parsed_args.columns:
            return super().run(parsed_args)
        self.say(*narrate(self.fields(parsed_args)))
        return 0

    def fields(self, args: Arguments) -> Row:
        if args.refused and (args.request or _flagged(args)):
            raise InvalidRequest("Give either --refused or a request, not both.")
        request = None if args.refused else _request(args)
        with connect(self.app, DECISION_SECONDS) as workers:
            if request:
                return workers.explain(host=args.host, **request)
            if explanation := workers.explain_refusal(args.refused, args.host):
                return explanation
        raise InvalidRequest(
            f"No worker remembers refusing {args.refused}: each keeps its latest refusals until "
            "it stops. Look for it in their logs, or give the request by flags."
        )


class Capacity(Showing):
    """Count how many more instances of a kind fit, in all and in each zone. Claims nothing."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        _add_request_flags(parser)

    def fields(self, args: Arguments) -> Row:
        request = _request(args)
        with connect(self.app, DECISION_SECONDS) as workers:
            return workers.capacity(**request)
