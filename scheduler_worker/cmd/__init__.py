"""The project's programs, and the start-up, logging and config checks that they share."""

import os

# After any AVX-512 instruction many Xeons lower their clock for a while, which makes the Python
# code between two numpy calls take a quarter longer. numpy reads this variable when it is first
# imported, so it is set here, before any program imports numpy.
if "NPY_ENABLE_CPU_FEATURES" not in os.environ:
    os.environ.setdefault("NPY_DISABLE_CPU_FEATURES", "X86_V4 AVX512_ICL AVX512_SPR")
