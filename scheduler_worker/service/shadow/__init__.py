"""Deciding on a copy of each call to nova-scheduler, and comparing with what Nova chose."""

from scheduler_worker.service.shadow.follower import Shadow, check_shadow_config

__all__ = ["Shadow", "check_shadow_config"]
