"""The questions that `scheduler-manage` asks a cloud, and the changes that it makes to one.

Every method raises as `session.plain_errors` says, and none tries again by itself.
"""

import contextlib
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from typing import Any, NamedTuple

from keystoneauth1.identity import BaseIdentityPlugin
from openstack.compute.v2.flavor import Flavor
from openstack.compute.v2.migration import Migration
from openstack.compute.v2.server import Server
from openstack.compute.v2.service import Service
from openstack.connection import Connection
from openstack.exceptions import (
    ConflictException,
    DuplicateResource,
    HttpException,
    NotFoundException,
)
from openstack.utils import ensure_service_version

from scheduler_worker.model.errors import ConfigError, InvalidRequest
from scheduler_worker.openstack.bridge.queries import ENDED_MIGRATIONS
from scheduler_worker.openstack.compute.session import Refused, plain_errors

# Nova uses the caller's token until a move ends, unless it has been given a service user.
LEAST_TOKEN_SECONDS = 900
# A server that has been waiting for a host for longer than this was abandoned, and goes nowhere.
_SCHEDULING_TIME = timedelta(minutes=15)


class Occupancy(NamedTuple):
    """What Nova has on one host."""

    node_uuids: set[str]
    server_uuids: list[str]


class CloudApi:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    # Hosts

    @plain_errors()
    def services(self) -> dict[str, Service]:
        """By host. Those of a cell that nova-api cannot reach are missing."""
        found = self._connection.compute.services(binary="nova-compute")
        return {service.host: service for service in found}

    @plain_errors()
    def service(self, host: str) -> Service:
        for service in self._connection.compute.services(binary="nova-compute", host=host):
            return service
        raise Refused(f"Nova does not list the host {host}. Is its cell down?")

    @plain_errors()
    def disable(self, service: Service, reason: str) -> None:
        self._connection.compute.disable_service(service.id, disabled_reason=reason)

    @plain_errors()
    def occupancy(self, host: str) -> Occupancy:
        """This asks for hypervisors, as a list of servers is just empty while a cell is down."""
        # A node is nearly always named after its host, which spares listing all of them.
        for query in {"hypervisor_hostname_pattern": host.partition(".")[0]}, {}:
            with contextlib.suppress(NotFoundException):
                found = self._connection.compute.hypervisors(True, with_servers=True, **query)
                if nodes := [node for node in found if node.service_details["host"] == host]:
                    # Each node is shown with the servers of its whole host.
                    servers = [each["uuid"] for each in nodes[0].servers or ()]
                    return Occupancy({node.id for node in nodes}, servers)
        raise Refused(f"Nova lists no hypervisor of {host}, so it cannot say what runs there.")

    # Servers

    @plain_errors()
    def server(self, uuid: str) -> Server | None:
        with contextlib.suppress(NotFoundException):
            return self._connection.compute.get_server(uuid)
        return None

    @plain_errors()
    def servers_without_a_host(self) -> list[Server]:
        """Those that are being built or unshelved, and may have been given a host already."""
        since = (datetime.now(UTC) - _SCHEDULING_TIME).isoformat()
        return [
            server
            for status in ("BUILD", "SHELVED_OFFLOADED")
            for server in self._connection.compute.servers(
                all_projects=True, status=status, changes_since=since
            )
            if not server.compute_host and (status == "BUILD" or server.task_state)
        ]

    # Migrations

    @plain_errors()
    def last_migration(self, uuid: str) -> Migration | None:
        return next(self._connection.compute.migrations(server_id=uuid), None)

    @plain_errors()
    def open_migrations(self, host: str) -> list[Migration]:
        """From the host, or to it."""
        found = self._connection.compute.migrations(host=host)
        return [each for each in found if each.status not in ENDED_MIGRATIONS]

    @plain_errors()
    def memory_left_to_copy(self, uuid: str) -> int | None:
        """In bytes, if the hypervisor has said."""
        with contextlib.suppress(NotFoundException):
            for migration in self._connection.compute.server_migrations(uuid):
                return migration.memory_remaining_bytes  # type: ignore[no-any-return]
        return None

    @plain_errors()
    def migrate(self, uuid: str, host: str, is_live: bool) -> None:
        """Nova puts the host to the scheduler, which may refuse it."""
        self._renew_token()
        compute = self._connection.compute
        try:
            if is_live:
                compute.live_migrate_server(uuid, host=host, block_migration="auto")
            else:
                compute.migrate_server(uuid, host=host)
        except HttpException as error:
            # Nova itself has tried and failed, and each further try would be another migration.
            if error.status_code == HTTPStatus.INTERNAL_SERVER_ERROR:
                raise Refused(f"Nova failed to start it: {error.details!s}") from None
            raise

    @plain_errors()
    def confirm(self, uuid: str) -> None:
        self._renew_token()
        # Nova may have just confirmed it by itself, after `resize_confirm_window`.
        with contextlib.suppress(ConflictException):
            self._connection.compute.confirm_server_resize(uuid)

    def _renew_token(self) -> None:
        session = self._connection.session
        if not isinstance(session.auth, BaseIdentityPlugin):
            return
        session.invalidate()
        token = session.auth.get_access(session)
        # A token that was got with another token ends when that one does.
        is_renewable = not self._connection.config.config["auth_type"].endswith("token")
        if not is_renewable and token.will_expire_soon(LEAST_TOKEN_SECONDS):
            raise ConfigError(
                f"The token expires at {token.expires:%H:%M} UTC, and Nova needs it until a move "
                "ends. Give a newer one, or a password or an application credential."
            )

    # Names

    @plain_errors()
    def project_id(self, name: str) -> str:
        identity = ensure_service_version(self._connection.identity, "3")
        return str(_the_one("project", name, identity.find_project).id)

    @plain_errors()
    def server_id(self, name: str) -> str:
        find = self._connection.compute.find_server
        return str(_the_one("server", name, find, all_projects=True).id)

    @plain_errors()
    def flavor(self, name: str) -> Flavor:
        find = self._connection.compute.find_flavor
        flavor: Flavor = _the_one("flavor", name, find, get_extra_specs=True, is_public="None")
        return flavor


def _the_one(kind: str, name: str, find: Any, **options: Any) -> Any:
    try:
        return find(name, ignore_missing=False, **options)
    except NotFoundException:
        raise InvalidRequest(f"The cloud has no {kind} named {name!r}.") from None
    except DuplicateResource:
        raise InvalidRequest(f"More than one {kind} is named {name!r}: give the id.") from None
