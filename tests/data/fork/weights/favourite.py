"""What a fork might add to nova/scheduler/weights."""

from nova.scheduler import weights


class FavouriteWeigher(weights.BaseHostWeigher):
    def weight_multiplier(self, host_state):
        return 100

    def _weigh_object(self, host_state, weight_properties):
        return int(host_state.host == weight_properties.get_scheduler_hint("favourite"))
