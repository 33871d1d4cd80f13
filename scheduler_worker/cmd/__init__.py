"""The commands."""

import os

# After any AVX-512 instruction many Xeons lower their clock for a while, and the Python between two
# of numpy's steps then takes a quarter longer. numpy reads this when it is first imported.
if "NPY_ENABLE_CPU_FEATURES" not in os.environ:
    os.environ.setdefault("NPY_DISABLE_CPU_FEATURES", "X86_V4 AVX512_ICL AVX512_SPR")
