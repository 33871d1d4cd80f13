"""Which traits the scheduler of each Nova release asks for, beyond those that a request names.

A host reports only the traits that its release knows. Asking an older cloud for a newer trait would
refuse every host, so the worker asks for what that cloud's own scheduler would.
"""

import enum
import functools

import numpy as np
import os_traits

from scheduler_worker.state.fleet.fleet import Fleet
from scheduler_worker.state.fleet.state import HostState


class Release(enum.IntEnum):
    """A Nova release. Its value is the version in the service records of that release."""

    YOGA = 61
    NOVA_2023_1 = 66
    NOVA_2024_1 = 67
    NOVA_2025_1 = 68
    NOVA_2025_2 = 70
    NOVA_2026_1 = 72
    NOVA_34 = 74


# When a request implies them, a release asks for the traits listed under it and under every earlier
# release. Every release can also be set to ask for the traits of an image's format, architecture
# and devices. Of those, only the ones that are newer than Yoga are listed.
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
        # This is required only once every nova-compute reports it: see `marks.owner_is_declared`.
        os_traits.OWNER_NOVA,
    },
}

# A request that implies none of these traits is treated alike by every release.
NEWER_THAN_YOGA = frozenset[str]().union(*FIRST_ASKED_BY.values()) - FIRST_ASKED_BY[Release.YOGA]

_HAS_VTPM = {os_traits.COMPUTE_SECURITY_TPM_1_2, os_traits.COMPUTE_SECURITY_TPM_2_0}
_TPM_MODELS = {os_traits.COMPUTE_SECURITY_TPM_CRB, os_traits.COMPUTE_SECURITY_TPM_TIS}
_TPM_SECRETS = set(os_traits.get_traits("COMPUTE_SECURITY_TPM_SECRET_SECURITY_"))
_TPM_TRAITS = _HAS_VTPM | _TPM_MODELS | _TPM_SECRETS


def traits_not_asked(fleet: Fleet) -> frozenset[str]:
    """Return the traits that Nova 34 would add to a request, but this cloud's Nova would not."""
    clues = fleet.categories(_release_clues, _release_clues)
    in_use = [clues.values[code] for code in np.flatnonzero(np.bincount(clues.codes)).tolist()]
    version = max((version for version, _ in in_use if version), default=Release.NOVA_34)
    return _not_asked(version, frozenset[str]().union(*(traits for _, traits in in_use)))


def _release_clues(node: HostState) -> tuple[int | None, frozenset[str]]:
    """Return only the facts that reveal the release, so that nodes fall into few categories."""
    return node.report.facts.nova_conductor_version, node.traits & _TPM_TRAITS


@functools.lru_cache(maxsize=16)
def _not_asked(version: int, reported: frozenset[str]) -> frozenset[str]:
    newer = (traits for release, traits in FIRST_ASKED_BY.items() if release > version)
    not_asked = frozenset[str]().union(*newer)
    # A host that predates these traits supports both TPM models, and keeps the secret in the user's
    # name. So the traits are not required until some host reports one. This matters just after the
    # controllers are upgraded, and when there is no bridge to tell the release.
    if reported & _HAS_VTPM:
        if not reported & _TPM_MODELS:
            not_asked |= _TPM_MODELS
        if not reported & _TPM_SECRETS:
            not_asked |= {os_traits.COMPUTE_SECURITY_TPM_SECRET_SECURITY_USER}
    return not_asked
