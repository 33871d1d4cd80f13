"""Calls to an OpenStack service, set up by its section of nova.conf."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

from keystoneauth1 import exceptions, loading
from oslo_config import cfg

from scheduler_worker.conf import register
from scheduler_worker.model.errors import ConfigError, OptionFault, SchedulerUnavailable
from scheduler_worker.model.throttle import Throttle
from scheduler_worker.openstack.placement.retry import through_outage

# keystoneauth's own default is to wait for ever.
DEFAULT_TIMEOUT = 30


class Reply(NamedTuple):
    status: int
    body: Any


class RestService:
    """Thread-safe. Any answer that the caller does not expect is an outage."""

    def __init__(
        self, conf: cfg.ConfigOpts, section: str, service_type: str, version: str | None = None
    ) -> None:
        self._name = section.capitalize()
        self._headers = {"Accept": "application/json"}
        self._throttle = Throttle()
        if version:
            self._headers["OpenStack-API-Version"] = f"{service_type} {version}"
        try:
            self._adapter = _connect(conf, section, service_type)
        except (exceptions.ClientException, cfg.Error, TypeError) as error:
            raise ConfigError(f"[{section}]: {error}") from None

    def call(
        self,
        method: str,
        path: str,
        *,
        query: Any = None,
        body: Any = None,
        expected: Collection[int] = (),
        request_id: str | None = None,
    ) -> Reply:
        """`expected` lists the error statuses to return, not raise. Only reads are tried again."""
        send = functools.partial(self._send, method, path, query, body, expected, request_id)
        return through_outage(send) if method == "GET" else send()

    def _send(
        self,
        method: str,
        path: str,
        query: Any,
        body: Any,
        expected: Collection[int],
        request_id: str | None,
    ) -> Reply:
        try:
            response = self._adapter.request(
                path,
                method,
                params=query,
                json=body,
                headers=dict(self._headers),
                global_request_id=request_id,
                raise_exc=False,
            )
            if response.ok or response.status_code in expected:
                return Reply(response.status_code, response.json() if response.content else None)
            fault = f"{response.status_code} {response.text[:500]!r}"
        except (exceptions.ClientException, ValueError) as error:
            fault = str(error)
        # Tenants read the exception, so addresses stay in the log.
        self._throttle.warn(
            (method, path), "%s failed on %s %s: %s", self._name, method, path, fault
        )
        raise SchedulerUnavailable(f"{self._name} is unavailable.")


def _connect(conf: cfg.ConfigOpts, section: str, service_type: str) -> Any:
    credentials = conf[section].auth_section or section
    register(conf, credentials, loading.get_auth_common_conf_options())
    register(conf, section, loading.get_session_conf_options())
    register(conf, section, loading.get_adapter_conf_options(include_deprecated=False))
    conf.set_default("service_type", service_type, section)
    conf.set_default("valid_interfaces", ["internal", "public"], section)
    conf.set_default("timeout", DEFAULT_TIMEOUT, section)

    auth = loading.load_auth_from_conf_options(conf, section)
    if auth is None:
        raise ConfigError(
            OptionFault(credentials, "auth_type", "must be set, as it is in nova.conf")
        )
    session = loading.load_session_from_conf_options(conf, section, auth=auth)
    return loading.load_adapter_from_conf_options(conf, section, session=session)
