"""The statuses of Nova's migration records, which its API and its databases spell alike."""

# A migration with any other status is still open. That includes "finished", which means that a
# cold migration or a resize is waiting to be confirmed.
ENDED_MIGRATIONS = ("confirmed", "reverted", "error", "failed", "completed", "cancelled", "done")
