"""Reads a host's measured load, whether it is part of a report or comes by itself."""

from typing import Annotated, Any

import msgspec

from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.limits import MAX_MEASURED_INSTANCES
from scheduler_worker.model.load import Load
from scheduler_worker.model.parsing import parse
from scheduler_worker.model.report import HostReport
from scheduler_worker.model.value import Amount, Identifier, Name, NodeKey, Value


class _Reading(Value, frozen=True):
    cpu: Amount
    instances: Annotated[
        dict[Identifier, Amount], msgspec.Meta(max_length=MAX_MEASURED_INSTANCES)
    ] = {}
    previous_cpu: Amount | None = None


class _NodeReading(Value, frozen=True):
    host: Name
    load: _Reading
    hypervisor_hostname: Name | None = None


def read_load(given: Any) -> Load:
    """Reads the `load` of a report. Raises InvalidRequest."""
    return Load(*msgspec.structs.astuple(parse(given, _Reading, "load")))


def why_load_is_ignored(report: HostReport) -> str:
    """Says what is wrong with the report's `load`, if that is an object that could not be read."""
    try:
        if isinstance(given := report.extra.get("load"), dict):
            read_load(given)
    except InvalidRequest as fault:
        return str(fault)
    return ""


def read_node_load(entry: Any) -> tuple[NodeKey, Load]:
    """Reads an entry of `update_load`, which is a report with only its names and its `load`."""
    given = parse(entry, _NodeReading, "")
    key = given.host, given.hypervisor_hostname or given.host
    return key, Load(*msgspec.structs.astuple(given.load))
