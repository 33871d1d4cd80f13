"""The types that a spare host can take, and what it offers as each."""

from typing import Annotated, Any

import msgspec

from scheduler_worker.model.hardware import MAX_CPUS
from scheduler_worker.model.value import Count, Figure, Value

# This name is not a real type. Its profile is what a spare adds to its rack's totals while it has
# no type.
MOCKUP = "mockup"


class CellProfile(Value, frozen=True):
    cpus: Annotated[int, msgspec.Meta(ge=0, le=MAX_CPUS)]
    mem: Count


class NumaProfile(Value, frozen=True, forbid_unknown_fields=True):
    cell_0: CellProfile
    cell_1: CellProfile


class Profile(Value, frozen=True):
    """A host's totals as one type, overcommit included."""

    vcpus: Figure = msgspec.field(name="avail_vcpus")
    memory_mb: Figure = msgspec.field(name="avail_mem")
    disk_gb: Figure = msgspec.field(name="avail_local_disk")
    numa: NumaProfile | None = None
    default: bool = False


# The key is the type's name in lower case.
Profiles = dict[str, Profile]


def read_profiles(candidate_host_types: dict[str, Any]) -> Profiles:
    """Returns each type's default profile. Raises ValueError naming the type and the field."""
    profiles: Profiles = {}
    for name, given in candidate_host_types.items():
        try:
            listed = _lower_keys(given if isinstance(given, list) else [given])
            options = msgspec.convert(listed, list[Profile], strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(f"type {name!r}: {error}") from None
        if not options:
            raise ValueError(f"type {name!r} has no profile")
        if name.lower() in profiles:
            raise ValueError(f"type {name!r} is given twice")
        profiles[name.lower()] = next((each for each in options if each.default), options[0])
    return profiles


def _lower_keys(value: Any, depth: int = 4) -> Any:
    """Puts keys in lower case, from a list of profiles down to the fields of a NUMA cell."""
    if depth and isinstance(value, list):
        return [_lower_keys(item, depth - 1) for item in value]
    if depth and isinstance(value, dict):
        return {key.lower(): _lower_keys(item, depth - 1) for key, item in value.items()}
    return value
