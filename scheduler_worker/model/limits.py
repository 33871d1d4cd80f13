"""Stated limits, each above anything real. Input past one is refused at once."""

MAX_REQUESTS_PER_CALL = 1_000
MAX_INSTANCES_PER_REQUEST = 10_000
MAX_REQUEST_BYTES = 4 << 20
# RabbitMQ 4 takes 16 MiB by default, and an envelope goes round the reply.
MAX_REPLY_BYTES = 16_000_000
MAX_NODES = 250_000
MAX_REPORT_BYTES = 1 << 20
MAX_NODES_PER_HOST = 100_000
# In one report. The fleet may have any number.
MAX_RESOURCE_CLASSES = 500
MAX_QUERY_DEPTH = 32
MAX_QUERY_TERMS = 1_000
MAX_WAITING_CALLS = 1_000
MAX_HOLDS = 1_000
MAX_HOLD_BYTES = 1 << 20
MAX_STACK_INSTANCES = 500
# Its members, and its rules.
MAX_STACK_PARTS = 50
# The PCI requests of all the instances of a request, as each claim stores its own.
MAX_PCI_BYTES = 16 << 20

# In characters. Nova's own columns hold 255, and a label's value may be a list of names.
MAX_IDENTIFIER_LENGTH = 1_024
MAX_TEXT_LENGTH = 65_535
# Of a log line or an error.
MAX_MESSAGE_LENGTH = 4_000
# Of any JSON. The largest float has 309 digits.
MAX_DEPTH = 100
MAX_DIGITS = 400
