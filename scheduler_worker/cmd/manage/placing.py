"""The commands `scheduler-manage select`, `explain` and `capacity`, and the flags of a request."""

import argparse
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cliff.formatters.base import ListFormatter

from scheduler_worker.client import InvalidRequest, Request
from scheduler_worker.cmd.manage import names
from scheduler_worker.cmd.manage.base import (
    Arguments,
    Command,
    Listing,
    Narrated,
    Row,
    Showing,
    cell,
    key_value,
)
from scheduler_worker.cmd.manage.inputs.requests import (
    POLICIES,
    missing_size,
    read_request_file,
    read_requests,
    to_keywords,
)
from scheduler_worker.cmd.manage.inputs.tables import Entry
from scheduler_worker.cmd.manage.narration import narrate
from scheduler_worker.cmd.manage.workers import DECISION_SECONDS, Workers, connect
from scheduler_worker.model.text import printable

_NUMBER: dict[str, Any] = {"type": int, "metavar": "N"}
_PAIRS: dict[str, Any] = {"type": key_value, "action": "append", "metavar": "KEY=VALUE"}
_UUIDS: dict[str, Any] = {"action": "append", "metavar": "UUID"}
# Each row has a flag, the field of a request file that it sets, its help, and argparse's settings.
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
    ("--instance", "instance_uuids", "An instance to place. Made up if not given.", _UUIDS),
    ("--availability-zone", "availability_zone", "Only this zone.", {"metavar": "ZONE"}),
    ("--project", "project_id", "An id or, with --os-cloud, a name.", {"metavar": "PROJECT"}),
    ("--hint", "hints", "A scheduler hint.", _PAIRS),
    ("--group", "group", "A server group. Without it, --policy makes one.", {"metavar": "ID"}),
    ("--policy", "policy", f"The group's policy, such as {', '.join(POLICIES)}.", {}),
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

    `run` looks up names first, so a subclass finds an id in `args.project_id`, and the flavor's
    fields in `args.flavor`.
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
            "--flavor", help="A flavor's name or id, which needs --os-cloud. Flags override it."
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
        return super().run(Arguments(**vars(args) | looked_up))

    def is_behind_nova(self, args: Arguments) -> bool:
        with connect(self.app) as workers:
            return workers.is_behind_nova()


def flagged_fields(args: Arguments) -> dict[str, Any]:
    """Returns the fields of the request that were given by flags such as --vcpus."""
    given = {field: getattr(args, field) for _, field, _, _ in _REQUEST_FLAGS}
    return {field: value for field, value in given.items() if value is not None}


def gives_a_request(args: Arguments) -> bool:
    """Tells whether --request or --flavor gives a whole request, for other flags to override."""
    return bool(args.request or args.flavor)


def request_from(args: Arguments, stored: dict[str, Any] | None = None) -> Request:
    """Returns the request of the --request file, or else the `stored` one, with flags applied."""
    return _with_flags(args, read_request_file(args.request) if args.request else stored or {})


def _with_flags(args: Arguments, fields: dict[str, Any]) -> Request:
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


def _stored_request(workers: Workers, instance_uuid: str) -> dict[str, Any]:
    if decisions := workers.why(instance_uuid)["decisions"]:
        return {"spec": decisions[-1]["spec"]}
    raise InvalidRequest(f"The history has no request for {instance_uuid}: give --vcpus and --ram.")


class Select(TakesARequest, Listing):
    """Choose hosts and claim them, as a conductor does. `claim release` gives them back."""

    columns = ("instance_uuid", "host", "nodename", "availability_zone", "alternates")

    def rows(self, args: Arguments) -> Iterator[Row]:
        request = request_from(args)
        with connect(self.app, DECISION_SECONDS) as workers:
            selections = workers.select(**request)
        for selection in selections:
            alternates = [other.host for other in selection.alternates]
            yield vars(selection) | {"nodename": selection.node, "alternates": alternates}


class Explain(TakesARequest, Narrated):
    """Say where a request would go and why, or why it cannot be placed. Claims nothing.

    With `--instance` and no sizes, the request is that instance's latest in the history.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--host", help="Also say why this host is refused, or loses.")
        parser.add_argument(
            "--refused",
            metavar="ID",
            help="In place of a request: the instance UUID or request id of a refusal.",
        )

    def lines(self, args: Arguments) -> list[str]:
        return narrate(self.fields(args))

    def fields(self, args: Arguments) -> Row:
        if args.refused and (gives_a_request(args) or flagged_fields(args)):
            raise InvalidRequest("Give either --refused or a request, not both.")
        lacks_size = not gives_a_request(args) and missing_size(flagged_fields(args))
        is_stored = args.instance_uuids and lacks_size
        request = None if args.refused or is_stored else request_from(args)
        with connect(self.app, DECISION_SECONDS) as workers:
            if is_stored:
                request = request_from(args, _stored_request(workers, args.instance_uuids[0]))
            if request:
                return workers.explain(host=args.host, **request)
            if explanation := workers.explain_refusal(args.refused, args.host):
                return explanation
        raise InvalidRequest(
            f"No worker remembers refusing {args.refused}, and the history has no such refusal. "
            "Look for it in the workers' logs, or give the request by flags."
        )


class Capacity(TakesARequest, Showing):
    """Count how many more instances of a kind fit, in all and in each zone. Claims nothing.

    A `--request` file with a list of flavors gives a row for each. If one of them is invalid, it
    counts 0, and a column gives the reasons.
    """

    # `take_action` keeps the entries of --request here, as standard input can be read only once.
    _flavors: list[Entry]

    def take_action(self, parsed_args: Arguments) -> tuple[Sequence[str], Iterable[Any]]:
        self._flavors = read_requests(parsed_args.request) if parsed_args.request else []
        if len(self._flavors) <= 1:
            return super().take_action(parsed_args)
        with connect(self.app, DECISION_SECONDS) as workers:
            rows = [self._row(workers, each, parsed_args) for each in self._flavors]
        zones = sorted({zone for row in rows for zone in row["zones"]})
        reason = ["reason"] if any(row["is_invalid"] for row in rows) else []
        return ["flavor", "instances", *map(printable, zones), *reason], [
            [cell(row["flavor"], parsed_args.formatter), row["instances"]]
            + [row["zones"].get(zone, 0) for zone in zones]
            + [cell(row.get(name), parsed_args.formatter) for name in reason]
            for row in rows
        ]

    def produce_output(self, parsed_args: Arguments, column_names: Sequence[str], data: Any) -> int:
        if len(self._flavors) <= 1:
            return super().produce_output(parsed_args, column_names, data)
        if not isinstance(self.formatter, ListFormatter):
            raise InvalidRequest(f"-f {parsed_args.formatter} cannot show a list of flavors.")
        shown = [name in (parsed_args.columns or column_names) for name in column_names]
        header, *rows = (list(itertools.compress(row, shown)) for row in (column_names, *data))
        self.formatter.emit_list(header, rows, self.app.stdout, parsed_args)
        return 0

    def fields(self, args: Arguments) -> Row:
        if args.request and not self._flavors:
            raise InvalidRequest(f"{args.request}: has no requests")
        request = _with_flags(args, self._flavors[0].fields if args.request else {})
        with connect(self.app, DECISION_SECONDS) as workers:
            return workers.capacity(**request)

    def _row(self, workers: Workers, flavor: Entry, args: Arguments) -> Row:
        name = (
            flavor.fields.get("name") or flavor.fields.get("flavor_name") or f"line {flavor.line}"
        )
        with flavor.locating_errors():
            request = _with_flags(args, {"flavor_name": name} | flavor.fields)
        try:
            return workers.capacity(**request) | {"flavor": name, "is_invalid": False}
        except InvalidRequest as fault:
            # Clouds keep flavors that can no longer boot, such as those for retired devices.
            nothing = {"instances": 0, "zones": {}, "reason": str(fault)}
            return nothing | {"flavor": name, "is_invalid": True}
