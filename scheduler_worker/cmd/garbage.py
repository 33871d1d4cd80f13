"""Has the garbage collector run less often, in the programs that hold a whole fleet in memory.

By default it walks the fleet again and again, which takes up to a third of a plan's time.
"""

import contextlib
import gc
from collections.abc import Iterator

# This is more objects than a cast of a hundred reports holds. If collections began in the middle of
# casts, their contents would be taken for lasting objects, and set off collections of the cache.
IN_A_WORKER = 100_000
# A plan's garbage holds arrays with an entry for each host, so less of it may pile up.
IN_A_COMMAND = 10_000
# To the collector, a threshold of zero means that it is off.
NEVER = 0


@contextlib.contextmanager
def collect_after(objects: int) -> Iterator[None]:
    """Within the block, a collection starts only once there are that many new objects."""
    usual = gc.get_threshold()
    gc.set_threshold(objects)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
