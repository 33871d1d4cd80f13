"""Which of Nova's services are up, by either of its service group drivers."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from oslo_config import cfg

from scheduler_worker.model.errors import ConfigError
from scheduler_worker.openstack.bridge import tables
from scheduler_worker.openstack.bridge.database import stamp


class ServiceGroup(ABC):
    """Thread-safe."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._down_time: int = conf.service_down_time
        if self._down_time <= conf.report_interval:
            # As in Nova, or every service would be down before each heartbeat.
            self._down_time = int(2.5 * conf.report_interval)

    def hosts_up(self, services: Sequence[Any]) -> set[str]:
        """The hosts of those rows of `services` that are up."""
        beats = zip(services, self._are_beating(services), strict=True)
        return {row.host for row, is_beating in beats if is_beating and not row.forced_down}

    @abstractmethod
    def may_be_silent(self) -> sa.ColumnElement[bool]:
        """A condition that leaves out rows of `services` whose heartbeat is sure to be recent."""

    @abstractmethod
    def beat(self, topic: str, host: str) -> None:
        """Leave a heartbeat wherever it is looked for besides the service's row."""

    @abstractmethod
    def _are_beating(self, services: Sequence[Any]) -> list[bool]: ...


class InDatabase(ServiceGroup):
    def may_be_silent(self) -> sa.ColumnElement[bool]:
        service = tables.services.c
        last_beat = sa.func.coalesce(service.last_seen_up, service.created_at)
        return last_beat < stamp(time.time() - self._down_time)

    def beat(self, topic: str, host: str) -> None:
        pass

    def _are_beating(self, services: Sequence[Any]) -> list[bool]:
        oldest = stamp(time.time() - self._down_time)
        return [(row.last_seen_up or row.created_at) >= oldest for row in services]


class InMemcached(ServiceGroup):
    """Through oslo.cache, as Nova goes, so that each key is on the server where Nova has it."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        super().__init__(conf)
        try:
            from oslo_cache import core

            core.configure(conf)
            self._region: Any = core.configure_cache_region(conf, core.create_region())
        except ImportError as error:
            raise ConfigError(f"[cache]: needs the Python package {error.name}") from None
        except Exception as error:  # each backend has its own, and may quote a password
            raise ConfigError(f"[cache]: cannot be used ({type(error).__name__})") from None
        if not conf.cache.enabled or conf.cache.backend == "dogpile.cache.null":
            raise ConfigError("servicegroup_driver: mc needs [cache] enabled, with a backend")

    def may_be_silent(self) -> sa.ColumnElement[bool]:
        return sa.true()

    def beat(self, topic: str, host: str) -> None:
        self._region.set(_key(topic, host), stamp(time.time()))

    def _are_beating(self, services: Sequence[Any]) -> list[bool]:
        keys = [_key(row.topic, row.host) for row in services]
        return list(map(bool, self._region.get_multi(keys, expiration_time=self._down_time)))


def _key(topic: str, host: str) -> str:
    return f"{topic}:{host}"


def load(conf: cfg.ConfigOpts) -> ServiceGroup:
    """Raises ConfigError. Opens no connection."""
    return InMemcached(conf) if conf.servicegroup_driver == "mc" else InDatabase(conf)
