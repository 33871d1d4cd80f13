"""Tells an option that the operator set from one that was left at its default."""

from oslo_config import cfg


def is_set(conf: cfg.ConfigOpts, section: str | None, name: str) -> bool:
    """Tells whether the operator gave the option a value, even one that equals its default."""
    found = conf.get_location(name, section)
    return found is not None and found.location.is_user_controlled
