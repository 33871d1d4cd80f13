"""Speed and memory, as ratios measured in one run. Start with `tox -e bench`."""

import scheduler_worker.cmd  # noqa: F401, which sets numpy up as for a worker
