"""The flags that give a request, and the command `scheduler-manage select`."""

import argparse
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from scheduler_worker.client import InvalidRequest, Request
from scheduler_worker.cmd.manage import Manage, names
from scheduler_worker.cmd.manage.base import (
    Arguments,
    Command,
    Row,
    key_value,
)
from scheduler_worker.cmd.manage.decisions import HOW_TO_NAME, decisions_on
from scheduler_worker.cmd.manage.inputs.requests import (
    POLICIES,
    missing_size,
    read_request_file,
    to_keywords,
)
from scheduler_worker.cmd.manage.listing import Column, Listing
from scheduler_worker.cmd.manage.narration import other_nodename
from scheduler_worker.cmd.manage.workers import DECISION_SECONDS, connect
from scheduler_worker.model.text import counted

_NUMBER: dict[str, Any] = {"type": int, "metavar": "N"}
_PAIRS: dict[str, Any] = {"type": key_value, "action": "append", "metavar": "KEY=VALUE"}
_UUIDS: dict[str, Any] = {"action": "append", "metavar": "UUID"}
# Each row has a flag, the field of a request file that it sets, its help, and argparse's settings.
_REQUEST_FLAGS: tuple[tuple[str, str, str, dict[str, Any]], ...] = (
    ("--vcpus", "vcpus", "vCPUs of each instance.", _NUMBER),
    ("--ram", "memory_mb", "Memory in MiB.", _NUMBER),
    ("--disk", "root_gb", "Root disk in GiB.", _NUMBER),
    ("--ephemeral", "ephemeral_gb", "Ephemeral disk in GiB.", _NUMBER),
    ("--swap", "swap", "Swap in MiB.", _NUMBER),
    ("--property", "extra_specs", "An extra spec of the flavor.", _PAIRS),
    ("--image-property", "image_properties", "A property of the image.", _PAIRS),
    ("--boot-from-volume", "is_bfv", "Charge no root disk.", {"action": "store_true"}),
    ("--count", "count", "How many instances, all or none.", _NUMBER),
    ("--instance", "instance_uuids", "An instance to place. Made up if not given.", _UUIDS),
    ("--availability-zone", "availability_zone", "Only this zone.", {"metavar": "ZONE"}),
    ("--project", "project_id", "An id or, with credentials, a name.", {"metavar": "PROJECT"}),
    ("--hint", "hints", "A scheduler hint.", _PAIRS),
    ("--group", "group", "A server group, as with --hint group=ID.", {"metavar": "ID"}),
    ("--policy", "policy", f"The group's policy, or a new group's: {', '.join(POLICIES)}.", {}),
    ("--scope", "scope", "Apply the policy by this key, such as rack.", {"metavar": "KEY"}),
    (
        "--max-per-host",
        "max_server_per_host",
        "Anti-affine members per host or scope (1).",
        _NUMBER,
    ),
    ("--member", "members", "An instance that is in the group already.", _UUIDS),
    ("--force-host", "force_hosts", "Only this host.", {"action": "append", "metavar": "HOST"}),
    ("--ignore-host", "ignore_hosts", "Not this host.", {"action": "append", "metavar": "HOST"}),
)


class TakesARequest(Command):
    """A command that takes a request by flags or from a file.

    `run` looks up names first, so a subclass finds an id in `args.project_id`, the flavor's fields
    in `args.flavor`, and the policy of a server group of Nova's in `args.policy`.
    """

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        flags = parser.add_argument_group("the request")
        source = flags.add_mutually_exclusive_group()
        source.add_argument(
            "--request",
            metavar="FILE",
            help="JSON, YAML or CSV; - is standard input. Flags override it.",
        )
        source.add_argument(
            "--flavor", help="A flavor's name or id, which needs credentials. Flags override it."
        )
        for flag, field, text, details in _REQUEST_FLAGS:
            text += " May be repeated." * (details.get("action") == "append")
            text += f" In a file: `{field}`."
            flags.add_argument(flag, dest=field, default=None, help=text, **details)
        return parser

    def run(self, parsed_args: Arguments) -> int:
        args, credentials = parsed_args, self.app.credentials
        is_behind_nova = functools.partial(self.is_behind_nova, args)
        looked_up = {
            "flavor": args.flavor and names.flavor_fields(args.flavor, credentials),
            "project_id": names.project_id(args.project_id, credentials, is_behind_nova),
        }
        return super().run(Arguments(**vars(args) | self._group_in_nova(args) | looked_up))

    def _group_in_nova(self, args: Arguments) -> dict[str, Any]:
        """Returns what the flags leave out of a server group that they only name."""
        name, credentials = args.group or dict(args.hints or ()).get("group"), self.app.credentials
        if not name or args.policy or args.request:
            return {}
        if not (credentials.are_given and self.is_behind_nova(args)):
            return {}
        found = names.group_fields(name, credentials)
        return found | flagged_fields(args) | {"group": found["group"]}

    def is_behind_nova(self, args: Arguments) -> bool:
        if getattr(args, "fleet", None):
            return self.app.credentials.are_given
        with connect(self.app) as workers:
            return workers.is_behind_nova()


def flagged_fields(args: Arguments) -> dict[str, Any]:
    """Returns the fields of the request that were given by flags such as --vcpus."""
    given = {field: getattr(args, field) for _, field, _, _ in _REQUEST_FLAGS}
    return {field: value for field, value in given.items() if value is not None}


def gives_a_request(args: Arguments) -> bool:
    """Tells whether --request or --flavor gives a whole request, for other flags to override."""
    return bool(args.request or args.flavor)


def request_from(args: Arguments) -> Request:
    """Returns the request of the flags, laid over that of any --request file."""
    return with_flags(args, read_request_file(args.request) if args.request else {})


def with_flags(args: Arguments, fields: dict[str, Any]) -> Request:
    flagged, fields = flagged_fields(args), fields | (args.flavor or {})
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


def add_refused(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--refused",
        metavar="ID",
        help=f"Take the request from a refusal in the history. Give {HOW_TO_NAME}.",
    )


def check_refused_stands_alone(args: Arguments) -> None:
    if gives_a_request(args) or flagged_fields(args):
        raise InvalidRequest("Give either --refused or a request, not both.")


def refused_request(app: Manage, given: str) -> Request:
    """Returns the latest refused request of the instance or request that was named."""
    found = decisions_on(app, given)
    for decision in reversed(found.decisions):
        if decision["outcome"] == "refused":
            return {"spec": decision["spec"], "instance_uuids": decision["instance_uuids"]}
    raise InvalidRequest(
        f"The history has no refusal of {given}. `history list --outcome refused` lists those that "
        f"it has, and you can name one by {HOW_TO_NAME}. For any other, give the request by flags."
    )


def stored_request(app: Manage, args: Arguments) -> Request:
    """Returns the latest request for the first --instance, with the other flags applied."""
    given, *others = args.instance_uuids
    found = decisions_on(app, given)
    if not found.decisions:
        raise InvalidRequest(f"The history has no request for {given}: give --vcpus and --ram.")
    request = with_flags(args, {"spec": found.decisions[-1]["spec"]})
    request["instance_uuids"] = [found.id, *others]
    return request


class Select(TakesARequest, Listing):
    """Choose hosts and claim them, as a conductor does. `claim release` gives them back."""

    columns = ("instance_uuid", "host", "nodename", "availability_zone", "alternates")
    table = (
        Column("instance_uuid", "instance"),
        Column("host"),
        Column("other_nodename", "node"),
        Column("availability_zone", "zone"),
        Column("alternates"),
    )

    def rows(self, args: Arguments) -> Iterator[Row]:
        request = request_from(args)
        with connect(self.app, DECISION_SECONDS) as workers:
            selections = workers.select(**request)
        for selection in selections:
            yield vars(selection) | {
                "nodename": selection.node,
                "other_nodename": other_nodename(selection.host, selection.node),
                "alternates": [other.host for other in selection.alternates],
            }

    def summary(self, rows: Sequence[Row]) -> list[str]:
        hosts = counted(len({row["host"] for row in rows}), "host")
        return [f"Claimed room for {counted(len(rows), 'instance')} on {hosts}."]
