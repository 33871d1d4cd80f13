"""Whether a host's CPU can take over a running guest."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

# libvirt's names for each maker's generations, oldest first. A host of one generation runs the
# guest models of the earlier ones, but for the flags that `_doubtful_flags` gives.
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
    """Empty is what a host does not say."""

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
    """What a host does not say is not held against it."""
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
    """`common_models` are those that the config says every host runs, in lower case.

    Only libvirt on the target knows for sure, so this is true only where there is evidence.
    """
    lost = source.flags - target.flags if target.flags else frozenset()
    model = (named_model(cpu_model) or "").lower()
    if differ(source.vendor, target.vendor) and model not in _GENERIC_MODELS:
        return False
    if not lost:
        return True
    if cpu_model is None:
        return bool(common_models)  # Whichever of them it has, the target runs it.
    if not model or not lost.isdisjoint(extra_flags):
        return False
    if model in (*_GENERIC_MODELS, *common_models):
        return True
    return _is_no_older(target.model, model) and lost.isdisjoint(_doubtful_flags(model))


def _is_no_older(model: str, other: str) -> bool:
    model, other = _VARIANT.sub("", model), _VARIANT.sub("", other)
    return any(other in line and model in line[line.index(other) :] for line in _GENERATIONS)


def _doubtful_flags(model: str) -> set[str]:
    """The flags that this model may have, and that a host of its age or newer may still lack."""
    flags = {"spec-ctrl", "ssbd", "ibpb"}  # These come with microcode.
    if _is_no_older(model, "haswell") and "-notsx" not in model:
        flags |= {"hle", "rtm"}
    if model.startswith(("skylake", "cascadelake")):
        flags.add("mpx")
    if _VARIANT.sub("", model) == "epyc":
        flags.add("monitor")
    return flags
