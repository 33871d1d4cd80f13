"""Looks up projects, flavors and server groups in OpenStack, where they have names."""

import re
from collections.abc import Callable
from typing import Any

from oslo_utils.uuidutils import is_uuid_like

from scheduler_worker.cmd.manage.credentials import HOW_TO_GIVE, Credentials
from scheduler_worker.model.errors import InvalidRequest

# Keystone generates ids of 32 hex digits, or 64 for LDAP entries. It also accepts a given UUID.
_KEYSTONE_ID = re.compile(r"[0-9a-f]{32}|[0-9a-f]{64}|[0-9a-f-]{36}", re.IGNORECASE)


def project_id(
    given: str | None, credentials: Credentials, is_behind_nova: Callable[[], bool]
) -> str | None:
    """Returns the id of the project that the operator gave by name or id.

    Without Nova, callers choose their own ids, so any text is taken as one.
    """
    if not given or not is_behind_nova():
        return given
    if _KEYSTONE_ID.fullmatch(given):
        return given.lower()
    if not credentials.are_given:
        raise InvalidRequest(
            f"{given!r} is not a project's id, and Nova tells the scheduler no names. "
            f"Give the id or, to have it looked up, {HOW_TO_GIVE}."
        )
    return credentials.cloud().project_id(given)


def may_be_a_server_name(given: str) -> bool:
    return not is_uuid_like(given.removeprefix("req-"))


def flavor_fields(name: str, credentials: Credentials) -> dict[str, Any]:
    """Looks up a flavor in Nova, and returns its fields as a request file would name them."""
    if not credentials.are_given:
        raise InvalidRequest(f"--flavor is looked up in Nova: {HOW_TO_GIVE}.")
    flavor = credentials.cloud().flavor(name)
    return {
        "flavor_name": flavor.name,
        "vcpus": flavor.vcpus,
        "memory_mb": flavor.ram,
        "root_gb": flavor.disk,
        "ephemeral_gb": flavor.ephemeral,
        "swap": flavor.swap or 0,
        "extra_specs": flavor.extra_specs,
    }


def group_fields(name: str, credentials: Credentials) -> dict[str, Any]:
    """Looks up a server group in Nova, and returns its fields as a request file would name them."""
    group = credentials.cloud().server_group(name)
    return {
        "group": group.id,
        "policy": group.policy,
        "members": group.member_ids,
        "max_server_per_host": (group.rules or {}).get("max_server_per_host"),
    }
