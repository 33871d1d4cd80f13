"""What the history takes for each decision, and how `why` fares as it grows."""

import contextlib
import random
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from benchmarks import workload
from benchmarks.bus import rig
from benchmarks.measure import Result, in_turns, ratio, timed
from scheduler_worker.client import Client
from scheduler_worker.storage.history.archive import Archive, Query, Row

_BATCH = 10_000


def why(broker):
    """Two workers side by side. Both really decide 1,000 times, and one gets copies of those."""
    rng = random.Random(7)
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def asking(name, size):
            url = f"sqlite:///{directory / name}"
            cloud = stack.enter_context(rig(broker, 1_000, {"ledger": {"connection": url}}))
            client = stack.enter_context(Client(cloud.url))
            uuids = []
            for _ in range(1_000):
                cloud.caller.select(arguments := workload.call(rng))
                uuids += arguments["instance_uuids"]
            client.why(uuids[-1])  # which stores what is waiting
            with contextlib.closing(Archive(url, timeout=60)) as archive:
                uuids += _add_copies(archive, size - len(uuids), rng)

            def ask():
                assert client.why(rng.choice(uuids))["decisions"]

            return lambda: timed(ask), 25

        many, few = in_turns(20, asking("large", 1_000_000), asking("small", 1_000))
        size = sum(path.stat().st_size for path in directory.glob("large-history*"))
    yield ratio("why, among a million decisions against a thousand", many.median, few.median, 3)
    yield Result("History, for each decision", size / 1e6, 2_000, " bytes", "SQLite, with indexes")


def _add_copies(archive, count, rng):
    """Older than the real ones, and with names of their own. Returns some that can be asked for."""
    entries = [entry for _, entry in archive.page(Query())]
    rows, start, findable = list(map(Row.of, entries)), time.time() - 86_400, []
    for first in range(0, count, _BATCH):
        batch = [
            rng.choice(rows)._replace(
                time=start + number / 100, names=[rng.getrandbits(64) - 2**63 for _ in range(2)]
            )
            for number in range(first, min(first + _BATCH, count))
        ]
        # To compress a body for each would take minutes.
        for index in range(0, len(batch), 100):
            findable.append(f"copy-{first + index}")
            entry = replace(entries[0], time=batch[index].time, instance_uuids=(findable[-1],))
            batch[index] = Row.of(entry)
        archive.add(batch)
    return findable
