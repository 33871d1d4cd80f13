"""Stated limits, each above anything real. Input past one is refused at once."""

MAX_INSTANCES_PER_REQUEST = 10_000
MAX_NODES = 250_000
MAX_REPORT_BYTES = 1 << 20
MAX_RESOURCE_CLASSES = 500
MAX_QUERY_DEPTH = 32
MAX_WAITING_CALLS = 1_000
