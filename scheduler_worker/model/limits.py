"""Limits on input, each well above any real use. Input that exceeds one is refused at once."""

MAX_REQUESTS_PER_CALL = 1_000
MAX_INSTANCES_PER_REQUEST = 10_000
MAX_REQUEST_BYTES = 4 << 20
# RabbitMQ 4 accepts 16 MiB by default, and the message's envelope needs some of that.
MAX_REPLY_BYTES = 16_000_000
MAX_NODES = 250_000
MAX_REPORT_BYTES = 1 << 20
MAX_NODES_PER_HOST = 100_000
# This limits one report. The fleet as a whole may have any number of classes.
MAX_RESOURCE_CLASSES = 500
# One host's load may name this many instances.
MAX_MEASURED_INSTANCES = 10_000
# The bridge reads no longer answer from Prometheus. 300,000 instances take a fifth of this.
MAX_PROMETHEUS_BYTES = 256 << 20
MAX_QUERY_DEPTH = 32
MAX_QUERY_TERMS = 1_000
MAX_WAITING_CALLS = 1_000
MAX_HOLDS = 1_000
MAX_HOLD_BYTES = 1 << 20
MAX_STACK_INSTANCES = 500
# A stack may have this many members, and this many rules.
MAX_STACK_PARTS = 50
MAX_MAINTENANCE_RUNS = 100
MAX_MOVES_AT_ONCE = 1_000
# This limits the PCI requests of all a request's instances together, as each claim stores a copy.
MAX_PCI_BYTES = 16 << 20
# The claims of one request store its `Spec` only if all the copies together fit in this.
MAX_SPEC_BYTES = 16 << 20

# Lengths are in characters. Nova's columns hold 255, but a label's value may be a list of names.
MAX_IDENTIFIER_LENGTH = 1_024
MAX_TEXT_LENGTH = 65_535
# A longer log line or error message is abridged.
MAX_MESSAGE_LENGTH = 4_000
# These limit the nesting and the numbers of any JSON. The largest float has 309 digits.
MAX_DEPTH = 100
MAX_DIGITS = 400
