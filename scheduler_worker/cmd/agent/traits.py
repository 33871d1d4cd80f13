"""Translates the kernel's CPU flags into os-traits names."""

import os_traits

from scheduler_worker.cmd.agent.machine import Machine

# The kernel and os-traits put underscores in different places, so names are compared without any.
_TRAITS = {name.replace("_", ""): name for name in os_traits.get_traits("HW_")}
_FAMILIES = {"x86_64": "X86", "i686": "X86"}
_VENDORS = {"Intel": "INTEL", "AMD": "AMD", "HygonGenuine": "AMD"}
# os-traits has an altogether different name for each of these x86 flags.
_TRAIT_NAMES_BY_FLAG = {
    "aes": "AESNI",
    "amd_ssb_no": "NO_SSB",
    "bmi1": "BMI",
    "fma": "FMA3",
    "gfni": "AVX512GFNI",
    "hle": "TSX",
    "ibrs": "SPEC_CTRL",
    "pclmulqdq": "CLMUL",
    "pni": "SSE3",
    "rtm": "TSX",
    "sha_ni": "SHA",
    "tdx_host_platform": "TDX",
    "vaes": "AVX512VAES",
    "vpclmulqdq": "AVX512VPCLMULQDQ",
}


def cpu_traits(machine: Machine) -> frozenset[str]:
    processor = machine.processor
    family = _FAMILIES.get(processor.arch, processor.arch)
    # A flag may have a trait of its family, one of its vendor, or both.
    prefixes = family, f"{family}_{_VENDORS.get(processor.vendor or '', '')}"
    flags = {*processor.features, *(_TRAIT_NAMES_BY_FLAG.get(flag) for flag in processor.features)}
    names = {f"HW_CPU_{prefix}_{flag}" for prefix in prefixes for flag in flags if flag}
    names.add(f"HW_ARCH_{processor.arch}")
    if any(len(core) > 1 for core in machine.cores):
        names.add(os_traits.HW_CPU_HYPERTHREADING)
    return frozenset(filter(None, (_TRAITS.get(name.upper().replace("_", "")) for name in names)))
