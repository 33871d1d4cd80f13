"""Decides whether a host's CPU can take over a running guest."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

# These are libvirt's names for each vendor's generations, oldest first. A host of one generation
# runs the guest models of the earlier ones, except that it may lack their `_doubtful_flags`.
_GENERATIONS = (
    (
        *("conroe", "penryn", "nehalem", "westmere", "sandybridge", "ivybridge", "haswell"),
        *("broadwell", "skylake-client", "skylake-server", "cascadelake-server", "icelake-server"),
        *("sapphirerapids", "graniterapids"),
    ),
    ("epyc", "epyc-rome", "epyc-milan", "epyc-genoa", "epyc-turin"),
)
_VARIANT = re.compile(r"-(notsx|ibrs|ibpb|v\d+)")
# Every x86-64 host runs these, whoever made it.
_GENERIC_MODELS = ("qemu64", "kvm64")
# With these modes, a guest has no named model, and Nova compares the two hosts instead.
_MODES_WITHOUT_MODEL = ("host-model", "host-passthrough", "none")


class Cpu(NamedTuple):
    """A host's CPU. A field is empty if the host does not report it."""

    arch: str
    vendor: str
    model: str
    flags: frozenset[str]


def cpu_of(cpu_info: dict[str, Any] | str | None) -> Cpu:
    given = cpu_info if isinstance(cpu_info, dict) else {}
    arch, vendor, model = (str(given.get(key) or "").lower() for key in ("arch", "vendor", "model"))
    flags = given.get("features")
    return Cpu(arch, vendor, model, frozenset(map(str, flags if isinstance(flags, list) else ())))


def differ(one: str, other: str) -> bool:
    """Tells whether two values are known to differ. An empty value is unknown, and matches any."""
    return bool(one and other and one != other)


def named_model(cpu_model: str | None) -> str | None:
    return None if cpu_model in _MODES_WITHOUT_MODEL else cpu_model


def can_take_over(
    source: Cpu,
    target: Cpu,
    cpu_model: str | None,
    extra_flags: Collection[str],
    common_models: Collection[str],
) -> bool:
    """Tells whether a guest can be live migrated from one CPU to the other.

    Only libvirt on the target knows for sure. If the target lacks a flag of the source, this is
    true only where there is evidence that the guest does not use it. `common_models` are the
    models that the config says every host runs, in lower case.
    """
    lost = source.flags - target.flags if target.flags else frozenset()
    model = (named_model(cpu_model) or "").lower()
    if differ(source.vendor, target.vendor) and model not in _GENERIC_MODELS:
        return False
    if not lost:
        return True
    if cpu_model is None:
        # The guest's model is not known, but if there are common models then it has one of them.
        return bool(common_models)
    if not model or not lost.isdisjoint(extra_flags):
        return False
    if model in (*_GENERIC_MODELS, *common_models):
        return True
    return _is_no_older(target.model, model) and lost.isdisjoint(_doubtful_flags(model))


def _is_no_older(model: str, other: str) -> bool:
    model, other = _VARIANT.sub("", model), _VARIANT.sub("", other)
    return any(other in line and model in line[line.index(other) :] for line in _GENERATIONS)


def _doubtful_flags(model: str) -> set[str]:
    """Returns the flags that this model may have, but that a newer host may still lack."""
    flags = {"spec-ctrl", "ssbd", "ibpb"}  # These come with microcode.
    if _is_no_older(model, "haswell") and "-notsx" not in model:
        flags |= {"hle", "rtm"}
    if model.startswith(("skylake", "cascadelake")):
        flags.add("mpx")
    if _VARIANT.sub("", model) == "epyc":
        flags.add("monitor")
    return flags
