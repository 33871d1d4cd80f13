"""Counts the room for each flavor of a list: for `capacity`, the report and a worker's metrics."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from scheduler_worker.client import InvalidRequest, Request
from scheduler_worker.cmd.manage.inputs.requests import read_requests, to_keywords
from scheduler_worker.cmd.manage.inputs.tables import Entry
from scheduler_worker.model import progress
from scheduler_worker.model.spec import Flavor, Spec
from scheduler_worker.model.text import counted, ram_size

Flavors = list[tuple[str, Request]]
# This is what `capacity` returns.
Answer = dict[str, Any]

_COMMON_FLAVORS = 8
_SIZES = ("vcpus", "memory_mb", "root_gb", "ephemeral_gb", "swap", "extra_specs")


def read_flavors(path: str) -> Flavors:
    if not (entries := read_requests(path)):
        raise InvalidRequest(f"{path}: has no flavors")
    return flavors_of(entries, to_keywords)


def flavors_of(
    entries: Sequence[Entry], to_request: Callable[[dict[str, Any]], Request]
) -> Flavors:
    """Returns the name and the request of each entry of a file."""
    flavors = []
    for entry in entries:
        name = entry.fields.get("name") or entry.fields.get("flavor_name") or f"line {entry.line}"
        with entry.locating_errors():
            flavors.append((name, to_request({"flavor_name": name} | entry.fields)))
    return flavors


def commonest_flavors(specs: Iterable[tuple[Spec | None, int]]) -> Flavors:
    """Returns the sizes that most instances have or, if none is known, a few usual ones."""
    counts, requests = Counter[tuple[str, str]](), dict[tuple[str, str], Request]()
    for spec, count in specs:
        if spec:
            sizes = {field: getattr(spec.flavor, field) for field in _SIZES}
            request = cast(
                Request, sizes | {"is_bfv": spec.is_bfv, "flavor_name": spec.flavor.name}
            )
            counts[key := (name_of(spec.flavor), repr(request))] += count
            requests[key] = request
    # One name may stand for several requests, as when some of them boot from a volume.
    by_name: dict[str, Request] = {}
    for key, _ in counts.most_common():
        by_name.setdefault(key[0], requests[key])
    commonest = list(by_name.items())[:_COMMON_FLAVORS]
    usual: Flavors = [
        (size_in_words(vcpus, 2048 * vcpus), {"vcpus": vcpus, "memory_mb": 2048 * vcpus})
        for vcpus in (1, 4, 16)
    ]
    return sorted(commonest, key=lambda each: (each[1]["memory_mb"], each[0])) or usual


def name_of(flavor: Flavor) -> str:
    """A flavor that has no name is described."""
    disk = [f"{flavor.root_gb} GiB disk"] if flavor.root_gb else []
    specs = map("=".join, sorted(flavor.extra_specs.items()))
    return flavor.name or ", ".join([size_in_words(flavor.vcpus, flavor.memory_mb), *disk, *specs])


def size_in_words(vcpus: int, memory_mb: int) -> str:
    return f"{counted(vcpus, 'vCPU')}, {ram_size(memory_mb)}"


def count_each(flavors: Flavors, capacity: Callable[[Request], Answer]) -> list[Answer]:
    """Returns each flavor's answer from `capacity`, with its name as `flavor`."""
    answers = []
    for name, request in progress.over(flavors, "Counting the room for each flavor"):
        try:
            answers.append(capacity(request) | {"flavor": name, "is_invalid": False})
        except InvalidRequest as fault:
            # Clouds keep flavors that can no longer boot, such as those for retired devices.
            nothing = {"instances": 0, "zones": {}, "is_exact": True, "reason": str(fault)}
            answers.append(nothing | {"flavor": name, "is_invalid": True})
    return answers


def room_in_words(answer: Answer) -> str:
    """Words the total, and claims no more than is known."""
    figure = f"{answer['instances']:,}"
    if answer["is_exact"] or figure == "0":
        return figure
    return f"about {figure}" if answer.get("is_estimate") else f"at least {figure}"
