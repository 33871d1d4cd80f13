"""Another caller of the worker, who makes single calls and notes how long each takes."""

import bisect
import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import workload
from benchmarks.measure import Times

# Claims are given back after this many calls, so that the fleet does not fill.
_CALLS_PER_RELEASE = 20
_IDLE_CALLS = 2000
_FRESH_IDLE_CALLS = 200


class Probe:
    def __init__(self, caller):
        self._caller, self._rng = caller, random.Random(3)
        self._claimed, self._calls, self._idle = [], [], []

    def idle(self):
        """Returns the last calls to the idle worker. Some are new, as speed drifts over time."""
        for _ in range(_CALLS_PER_RELEASE):  # The first calls after a pause are slower.
            self._call()
        for _ in range(_FRESH_IDLE_CALLS if self._idle else _IDLE_CALLS + _FRESH_IDLE_CALLS):
            start, end = self._call()
            self._idle.append(end - start)
        return Times(self._idle[-_IDLE_CALLS:])

    @contextlib.contextmanager
    def calling(self):
        """Makes one call after another for the length of the block."""
        is_over, self._calls = threading.Event(), []

        def keep_calling():
            while not is_over.is_set():
                self._calls.append(self._call())

        with ThreadPoolExecutor(1) as thread:
            calls = thread.submit(keep_calling)
            try:
                yield
            finally:
                is_over.set()
                calls.result()

    def during(self, spans):
        """Returns the calls that have ended so far, and that overlapped one of these spans of time.

        This is quick, or it would itself hold up the probe's thread.
        """
        calls, overlapping = self._calls[:], set()
        for start, end in spans:
            first = bisect.bisect(calls, start, key=lambda call: call[1])
            overlapping.update(range(first, bisect.bisect(calls, (end,))))
        return Times(calls[at][1] - calls[at][0] for at in overlapping)

    def _call(self):
        if len(self._claimed) == _CALLS_PER_RELEASE:
            self._caller.operate("release_claims", instance_uuids=self._claimed)
            self._claimed = []
        arguments = workload.call(self._rng)
        self._claimed += arguments["instance_uuids"]
        start = time.monotonic()
        self._caller.select(arguments)
        return start, time.monotonic()
