"""The operator's OpenStack credentials, which every command takes and a few use."""

import importlib.util
import os
from typing import TYPE_CHECKING

from scheduler_worker.model.errors import ConfigError

if TYPE_CHECKING:
    from scheduler_worker.openstack.compute.api import CloudApi
    from scheduler_worker.openstack.compute.session import Login

HOW_TO_GIVE = "give --os-cloud, or source an openrc file"
_FLAGS = ("--os-", "--insecure", "--tls-", "--collect-timing")
_VARIABLES = ("OS_CLOUD", "OS_AUTH_URL", "OS_AUTH_TYPE", "OS_AUTH_PLUGIN")


class Credentials:
    """Takes the OpenStack flags out of a command line, and connects with them on demand.

    openstacksdk takes a second to import, so it is imported only if a flag or a command needs it.
    """

    def __init__(self, arguments: list[str], timeout: float | None) -> None:
        self._timeout = timeout
        has_flags = any(each.startswith(_FLAGS) for each in arguments)
        self._login = _login(arguments) if has_flags else None
        self.other_arguments = self._login.other_arguments if self._login else arguments

    @property
    def are_given(self) -> bool:
        return bool(self._login) or any(map(os.environ.get, _VARIABLES))

    def require(self) -> None:
        if not self.are_given:
            raise ConfigError(f"This needs OpenStack credentials: {HOW_TO_GIVE}.")

    def cloud(self) -> "CloudApi":
        self.require()
        login = self._login or _login([])
        from scheduler_worker.openstack.compute.api import CloudApi

        return CloudApi(login.connect(self._timeout))


def _login(arguments: list[str]) -> "Login":
    if importlib.util.find_spec("openstack") is None:
        raise ConfigError("Calling OpenStack needs scheduler-worker[openstack] installed.")
    from scheduler_worker.openstack.compute.session import Login

    return Login(arguments)
