"""How busy a node's CPUs have been measured to be. All figures are in busy logical CPUs."""

from collections.abc import Mapping

from scheduler_worker.model.value import Amount, Value

# Shares are rounded to so many digits, so that a load which is at a limit is not found above it.
DIGITS = 6
# The bridge tells of no move that is more seconds ago than this.
LONGEST_COOL_DOWN = 86400
# If this is false in a server's metadata or its flavor's extra specs, `plan relieve` leaves it.
OPT_OUT_KEY = "scheduler:relieve"


class Arrival(Value, frozen=True):
    """An instance that came to its node so recently that the averages may not show all of it."""

    at: float
    # It is expected to keep this many CPUs busy.
    cpus: Amount


class Load(Value, frozen=True, omit_defaults=True):
    """One reading of a node, averaged over some minutes. Exports have these, so only add fields."""

    cpu: Amount
    instances: dict[str, Amount] = {}
    # This is what `cpu` was `[load] hot_for` earlier. Only a worker's first reading needs it.
    previous_cpu: Amount | None = None

    # A worker fills in the other fields when it takes the reading in. Times are by its clock.

    measured_at: float | None = None
    # This is the part of `cpu` that is no measured instance's, such as that of a storage daemon.
    own: Amount = 0
    # This is None if the node is not hot, and 0 if it has been hot for as long as is known.
    hot_since: float | None = None
    arrivals: dict[str, Arrival] = {}
    # This says when each instance that has lately moved here from another node did so.
    moved_at: dict[str, float] = {}


class LoadSettings(Value, frozen=True):
    """The options of `[load]` that workers and plans read. Percentages are shares here."""

    stale_after: float = 300
    average_over: float = 300
    hot: float = 0.8
    hot_for: float = 300
    source_margin: float = 0.05
    target_margin: float = 0.04
    cool_down: float = 3600
    busy_per_new_vcpu: float = 0.5

    @property
    def settling_time(self) -> float:
        """The seconds after which an instance that came or went no longer blurs the averages."""
        return 2 * self.average_over

    def oldest_known(self, now: float) -> float:
        """A reading from before this time is unknown. So is one at 0, which stands for none."""
        return max(now - self.stale_after, 1)

    def estimate(self, resources: Mapping[str, int]) -> float:
        """The shared CPUs that an instance of this size keeps busy, until it is measured."""
        return resources.get("VCPU", 0) * self.busy_per_new_vcpu

    @property
    def target_limit(self) -> float:
        """Relief takes no target beyond this load."""
        return round(self.hot - self.target_margin, DIGITS)


def in_percent(share: float) -> float:
    return round(100 * share, 1)
