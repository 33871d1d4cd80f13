"""Has the garbage collector run less often, in the programs that hold a whole fleet in memory.

By default it walks the fleet again and again, which takes up to a third of a plan's time.
"""

import contextlib
import gc
from collections.abc import Iterator

# Calls wait during a collection. So a worker collects its young objects a few thousand at a time,
# which takes a millisecond or two, and walks its whole cache only once in 5,000 of those.
IN_A_WORKER = 3_000, 2, 2_500
# A plan's garbage holds arrays with an entry for each host, so less of it may pile up.
IN_A_COMMAND = (10_000,)
# To the collector, a threshold of zero means that it is off.
NEVER = (0,)


@contextlib.contextmanager
def collect_after(thresholds: tuple[int, ...]) -> Iterator[None]:
    """Within the block, collections go by these arguments of `gc.set_threshold`."""
    usual = gc.get_threshold()
    gc.set_threshold(*thresholds)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
