"""Keeps the worker's threads together on one CPU.

Only one of them runs Python at a time. Spread over several CPUs, they wake each other for nothing
whenever numpy or a socket lets go of the interpreter, which costs a third of the throughput.
"""

import contextlib
import os
import threading
from pathlib import Path

# Where `/proc/PID/stat` has the CPU, counting from the end of the program's name.
_CPU_FIELD = 36


def gather_threads() -> None:
    """Confine the other threads to this thread's CPU. Call it just after this thread has slept.

    The kernel wakes an unconfined thread on an idle CPU if it can, so the worker avoids busy ones.
    """
    with contextlib.suppress(OSError):
        fields = Path("/proc/thread-self/stat").read_bytes().rpartition(b")")[2].split()
        _confine_others({int(fields[_CPU_FIELD])})


def release_threads() -> None:
    with contextlib.suppress(OSError):
        _confine_others(os.sched_getaffinity(0))


def _confine_others(cpus: set[int]) -> None:
    """Threads that libraries run outside Python are left alone."""
    ours = {thread.native_id for thread in threading.enumerate()} - {threading.get_native_id()}
    for id in map(int, os.listdir("/proc/self/task")):
        if id in ours:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(id, cpus)
