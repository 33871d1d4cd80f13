"""Which traits the scheduler of each Nova release asks for, beyond those that a request names.

A host reports only the traits that its release knows. Asking an older cloud for a newer trait would
refuse every host, so the worker asks for what that cloud's own scheduler would.
"""

import enum
import functools

import numpy as np
import os_traits

from scheduler_worker.engine.prefilters import marks
from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.fleet.state import HostState


class Release(enum.IntEnum):
    """The value is the version in the records of that release's services."""

    YOGA = 61
    NOVA_2023_1 = 66
    NOVA_2024_1 = 67
    NOVA_2025_1 = 68
    NOVA_2025_2 = 70
    NOVA_2026_1 = 72
    NOVA_34 = 74


# Each release asks for its own traits and those above it, when a request implies them. Every
# release can also be set to ask for the traits of an image's format, architecture and devices;
# of those, only the ones that are newer than Yoga are listed.
FIRST_ASKED_BY = {
    Release.YOGA: {
        os_traits.COMPUTE_ACCELERATORS,
        os_traits.COMPUTE_REMOTE_MANAGED_PORTS,
        os_traits.COMPUTE_SECURITY_TPM_1_2,
        os_traits.COMPUTE_SECURITY_TPM_2_0,
        os_traits.COMPUTE_SECURITY_UEFI_SECURE_BOOT,
        os_traits.COMPUTE_SOCKET_PCI_NUMA_AFFINITY,
        os_traits.HW_CPU_HYPERTHREADING,
    },
    Release.NOVA_2023_1: {
        os_traits.COMPUTE_EPHEMERAL_ENCRYPTION,
        os_traits.COMPUTE_EPHEMERAL_ENCRYPTION_LUKS,
        os_traits.COMPUTE_EPHEMERAL_ENCRYPTION_LUKSV2,
        os_traits.COMPUTE_EPHEMERAL_ENCRYPTION_PLAIN,
    },
    Release.NOVA_2024_1: {
        os_traits.COMPUTE_ADDRESS_SPACE_EMULATED,
        os_traits.COMPUTE_ADDRESS_SPACE_PASSTHROUGH,
        os_traits.COMPUTE_NET_VIRTIO_PACKED,
    },
    Release.NOVA_2025_1: {
        os_traits.COMPUTE_NET_VIF_MODEL_IGB,
        os_traits.COMPUTE_SECURITY_STATELESS_FIRMWARE,
        os_traits.COMPUTE_SECURITY_TPM_CRB,
        os_traits.COMPUTE_SECURITY_TPM_TIS,
    },
    Release.NOVA_2025_2: {
        os_traits.COMPUTE_SOUND_MODEL_VIRTIO,
        os_traits.HW_CPU_X86_AMD_SEV,
        os_traits.HW_CPU_X86_AMD_SEV_ES,
    },
    Release.NOVA_2026_1: {
        os_traits.COMPUTE_SECURITY_TPM_SECRET_SECURITY_DEPLOYMENT,
        os_traits.COMPUTE_SECURITY_TPM_SECRET_SECURITY_HOST,
        os_traits.COMPUTE_SECURITY_TPM_SECRET_SECURITY_USER,
    },
    Release.NOVA_34: {
        os_traits.HW_CPU_X86_AMD_SEV_SNP,
        os_traits.HW_CPU_X86_INTEL_TDX,
        # Only once every nova-compute reports it: see `marks.owner_is_declared`.
        os_traits.OWNER_NOVA,
    },
}

# The traits that some release does not ask for.
NEWER_THAN_YOGA = frozenset[str]().union(*FIRST_ASKED_BY.values()) - FIRST_ASKED_BY[Release.YOGA]

_HAS_VTPM = {os_traits.COMPUTE_SECURITY_TPM_1_2, os_traits.COMPUTE_SECURITY_TPM_2_0}
_TPM_MODELS = {os_traits.COMPUTE_SECURITY_TPM_CRB, os_traits.COMPUTE_SECURITY_TPM_TIS}
_TPM_SECRETS = set(os_traits.get_traits("COMPUTE_SECURITY_TPM_SECRET_SECURITY_"))


def traits_not_asked(fleet: Fleet) -> frozenset[str]:
    """The traits that a request of this cloud does not imply, though one of Nova 34 would."""
    by_traits = fleet.categories("traits of a release", _telling_traits)
    in_use = np.flatnonzero(np.bincount(by_traits.codes)).tolist()
    return _not_asked(frozenset[str]().union(*(by_traits.values[code] for code in in_use)))


def _telling_traits(node: HostState) -> frozenset[str]:
    """Leaving the others out puts the nodes of any cloud in a handful of categories."""
    prefixes = marks.NOVA_VERSION, "COMPUTE_SECURITY_TPM_"
    return frozenset(trait for trait in node.traits if trait.startswith(prefixes))


@functools.lru_cache(maxsize=16)
def _not_asked(reported: frozenset[str]) -> frozenset[str]:
    version = max(marks.nova_versions(reported), default=Release.NOVA_34)
    newer = (traits for release, traits in FIRST_ASKED_BY.items() if release > version)
    not_asked = frozenset[str]().union(*newer)
    # Hosts from before these traits have both models, and keep a secret in the user's name. They
    # are all that a cloud has just after its controllers were upgraded, or if it has no bridge.
    if reported & _HAS_VTPM:
        if not reported & _TPM_MODELS:
            not_asked |= _TPM_MODELS
        if not reported & _TPM_SECRETS:
            not_asked |= {os_traits.COMPUTE_SECURITY_TPM_SECRET_SECURITY_USER}
    return not_asked
