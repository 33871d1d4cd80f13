"""Logs in to a cloud, and translates its failures into errors that say what to do."""

import argparse
import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from http import HTTPStatus

import keystoneauth1.exceptions as keystone_errors
import openstack.config
import openstack.connection
import openstack.exceptions as sdk_errors
import requests.exceptions

from scheduler_worker.model.errors import ConfigError, SchedulerError, SchedulerUnavailable

# This is the first microversion in which a move to a named host cannot bypass the scheduler.
# It must stay below 2.95, from which an evacuated server arrives stopped.
MICROVERSION = "2.68"
REQUEST_SECONDS = 120
_TRANSIENT_STATUSES = (
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.INTERNAL_SERVER_ERROR,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)


class Refused(SchedulerError):
    """The cloud understood a request, and will not carry it out."""


class Login:
    """Credentials from the `--os-*` flags, or else from `OS_*` variables and clouds.yaml."""

    def __init__(self, arguments: Sequence[str]) -> None:
        parser = argparse.ArgumentParser("scheduler-manage", add_help=False, allow_abbrev=False)
        with _translate_credential_errors():
            self._config = openstack.config.OpenStackConfig(app_name="scheduler-manage")
            self._config.register_argparse_arguments(parser, list(arguments))
        # The library's default for the flag would win over the interface in clouds.yaml.
        parser.set_defaults(os_interface=os.environ.get("OS_INTERFACE"), timeout=None)
        self._flags, self.other_arguments = parser.parse_known_args(arguments)
        typed = {each.partition("=")[0] for each in arguments}
        # These were given on the command line, and do not merely come from the environment.
        self._typed = {
            name.removeprefix("os_"): value
            for name, value in vars(self._flags).items()
            if f"--{name.replace('_', '-')}" in typed
        }

    def connect(self, timeout: float | None) -> openstack.connection.Connection:
        """Returns a connection, without making any request yet."""
        flags = dict(vars(self._flags))
        load = functools.partial(
            self._config.get_one,
            compute_endpoint_override=flags.pop("os_endpoint_override"),
            compute_default_microversion=MICROVERSION,
            argparse=argparse.Namespace(**flags),
            api_timeout=timeout or REQUEST_SECONDS,
        )
        with _translate_credential_errors():
            # The library lets the `auth` of clouds.yaml win over a flag, unless that is in it too.
            stored = load(validate=False).config.get("auth") or {}
            region = load(auth={name: self._typed[name] for name in self._typed.keys() & stored})
        connection = openstack.connection.Connection(config=region, strict_proxies=True)
        # clouds.yaml may turn on a cache, whose answers would say where servers used to be.
        connection.cache_enabled = False
        return connection


@contextlib.contextmanager
def _translate_credential_errors() -> Iterator[None]:
    try:
        yield
    except (sdk_errors.ConfigException, keystone_errors.ClientException) as error:
        raise ConfigError(f"The OpenStack credentials cannot be used: {error}") from None


@contextlib.contextmanager
def translate_errors() -> Iterator[None]:
    """Turns the errors of openstacksdk and keystoneauth into ours.

    SchedulerUnavailable is a failure that may be temporary. Refused concerns this one request.
    ConfigError is a failure that every other request would meet too.
    """
    try:
        yield
    except keystone_errors.Unauthorized as error:
        raise ConfigError(f"Keystone refuses these credentials: {error.message}") from None
    except (keystone_errors.SSLError, keystone_errors.EndpointNotFound) as error:
        raise ConfigError(f"The cloud cannot be used with these settings: {error}") from None
    except sdk_errors.HttpException as error:
        details = str(error.details)
        answer = f"{error.status_code} for {error.url!s}: {details}"
        if error.status_code in _TRANSIENT_STATUSES:
            raise SchedulerUnavailable(f"The cloud answered {answer}") from None
        if error.status_code == HTTPStatus.UNAUTHORIZED:
            raise ConfigError(f"The cloud refuses the token. It answered {answer}") from None
        if error.status_code == HTTPStatus.FORBIDDEN:
            raise Refused(f"This needs an administrator's credentials: {details}") from None
        raise Refused(f"The cloud answered {error.status_code}: {details}") from None
    except (
        keystone_errors.ConnectionError,
        keystone_errors.DiscoveryFailure,
        keystone_errors.HttpServerError,
        keystone_errors.InvalidResponse,
        requests.exceptions.RequestException,
        sdk_errors.ServiceDiscoveryException,
    ) as error:
        raise SchedulerUnavailable(f"The cloud cannot be reached: {error}") from None
    except (keystone_errors.ClientException, sdk_errors.SDKException) as error:
        raise ConfigError(f"The cloud cannot be used with these settings: {error}") from None
