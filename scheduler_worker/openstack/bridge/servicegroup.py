"""Tells which of Nova's services are up, as either of Nova's service group drivers would."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from oslo_config import cfg

from scheduler_worker.model.errors import ConfigError
from scheduler_worker.openstack.bridge import tables
from scheduler_worker.openstack.bridge.database import db_time


class ServiceGroup(ABC):
    """The place where services leave their heartbeats. Implementations are thread-safe."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._down_time: int = conf.service_down_time
        if self._down_time <= conf.report_interval:
            # Nova makes the same correction. Without it,
            # a service would be down between heartbeats.
            self._down_time = int(2.5 * conf.report_interval)

    def hosts_up(self, services: Sequence[Any]) -> set[str]:
        """Returns the hosts that are up, given their rows of the `services` table."""
        beats = zip(services, self._have_recent_heartbeats(services), strict=True)
        return {row.host for row, is_alive in beats if is_alive and not row.forced_down}

    @abstractmethod
    def may_be_down(self) -> sa.ColumnElement[bool]:
        """Returns a condition on `services` that excludes rows known to have a recent heartbeat."""

    @abstractmethod
    def beat(self, topic: str, host: str) -> None:
        """Records a heartbeat, if this driver keeps them anywhere but in the service's row."""

    @abstractmethod
    def _have_recent_heartbeats(self, services: Sequence[Any]) -> list[bool]: ...


class DatabaseDriver(ServiceGroup):
    def may_be_down(self) -> sa.ColumnElement[bool]:
        service = tables.services.c
        last_beat = sa.func.coalesce(service.last_seen_up, service.created_at)
        return last_beat < db_time(time.time() - self._down_time)

    def beat(self, topic: str, host: str) -> None:
        pass

    def _have_recent_heartbeats(self, services: Sequence[Any]) -> list[bool]:
        oldest = db_time(time.time() - self._down_time)
        return [(row.last_seen_up or row.created_at) >= oldest for row in services]


class MemcachedDriver(ServiceGroup):
    """Uses oslo.cache as Nova does, so that each key is sought on the server that has it."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        super().__init__(conf)
        try:
            from oslo_cache import core

            core.configure(conf)
            self._region: Any = core.configure_cache_region(conf, core.create_region())
        except ImportError as error:
            raise ConfigError(f"[cache]: needs the Python package {error.name}") from None
        except Exception as error:  # Backends raise their own errors, which may quote passwords.
            raise ConfigError(f"[cache]: cannot be used ({type(error).__name__})") from None
        if not conf.cache.enabled or conf.cache.backend == "dogpile.cache.null":
            raise ConfigError("servicegroup_driver: mc needs [cache] enabled, with a backend")

    def may_be_down(self) -> sa.ColumnElement[bool]:
        return sa.true()

    def beat(self, topic: str, host: str) -> None:
        self._region.set(_key(topic, host), db_time(time.time()))

    def _have_recent_heartbeats(self, services: Sequence[Any]) -> list[bool]:
        keys = [_key(row.topic, row.host) for row in services]
        return list(map(bool, self._region.get_multi(keys, expiration_time=self._down_time)))


def _key(topic: str, host: str) -> str:
    return f"{topic}:{host}"


def load(conf: cfg.ConfigOpts) -> ServiceGroup:
    """Returns the configured driver without connecting to anything. Raises ConfigError."""
    return MemcachedDriver(conf) if conf.servicegroup_driver == "mc" else DatabaseDriver(conf)
