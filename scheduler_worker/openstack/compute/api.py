"""The calls that `scheduler-manage` makes to Nova and Keystone.

Every method raises the errors that `session.translate_errors` describes, and none retries.
"""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from typing import Any, NamedTuple

from keystoneauth1.identity import BaseIdentityPlugin
from openstack.compute.v2.flavor import Flavor
from openstack.compute.v2.migration import Migration
from openstack.compute.v2.server import Server
from openstack.compute.v2.server_group import ServerGroup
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
from scheduler_worker.openstack.compute.session import Refused, translate_errors
from scheduler_worker.openstack.migration_status import ENDED_MIGRATIONS

# No move is started with a token that cannot be renewed and expires sooner than this. Nova uses the
# caller's token until the move ends, unless it is configured with a service user.
LEAST_TOKEN_SECONDS = 900
# A server that has waited longer than this for a host is taken to be abandoned.
_SCHEDULING_TIME = timedelta(minutes=15)


class Occupancy(NamedTuple):
    """The compute nodes and the servers that Nova has on one host."""

    node_uuids: set[str]
    server_uuids: list[str]


class CloudApi:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    # Hosts

    @translate_errors()
    def services(self) -> dict[str, Service]:
        """Returns the nova-compute services by host, except in cells that nova-api cannot reach."""
        found = self._connection.compute.services(binary="nova-compute")
        return {service.host: service for service in found}

    @translate_errors()
    def service(self, host: str) -> Service:
        for service in self._connection.compute.services(binary="nova-compute", host=host):
            return service
        raise Refused(f"Nova does not list the host {host}. Is its cell down?")

    @translate_errors()
    def disable(self, service: Service, reason: str) -> None:
        self._connection.compute.disable_service(service.id, disabled_reason=reason)

    @translate_errors()
    def enable(self, service: Service) -> None:
        self._connection.compute.enable_service(service.id)

    @translate_errors()
    def occupancy(self, host: str) -> Occupancy:
        """Returns what is on the host, or raises Refused if Nova cannot say.

        It asks for hypervisors, because a list of servers is merely empty while a cell is down.
        """
        # A node is nearly always named after its host, so that is tried before listing them all.
        for query in {"hypervisor_hostname_pattern": host.partition(".")[0]}, {}:
            with contextlib.suppress(NotFoundException):
                found = self._connection.compute.hypervisors(True, with_servers=True, **query)
                if nodes := [node for node in found if node.service_details["host"] == host]:
                    # Each node is shown with the servers of its whole host.
                    servers = [each["uuid"] for each in nodes[0].servers or ()]
                    return Occupancy({node.id for node in nodes}, servers)
        raise Refused(f"Nova lists no hypervisor of {host}, so it cannot say what runs there.")

    # Servers

    @translate_errors()
    def server(self, uuid: str) -> Server | None:
        with contextlib.suppress(NotFoundException):
            return self._connection.compute.get_server(uuid)
        return None

    @translate_errors()
    def servers_without_a_host(self) -> list[Server]:
        """Returns the servers that are being built or unshelved and show no host.

        The scheduler may already have chosen one for them.
        """
        since = (datetime.now(UTC) - _SCHEDULING_TIME).isoformat()
        return [
            server
            for status in ("BUILD", "SHELVED_OFFLOADED")
            for server in self._connection.compute.servers(
                all_projects=True, status=status, changes_since=since
            )
            if not server.compute_host and (status == "BUILD" or server.task_state)
        ]

    @translate_errors()
    def stop(self, uuid: str) -> None:
        self._connection.compute.stop_server(uuid)

    # Migrations

    @translate_errors()
    def last_migration(self, uuid: str) -> Migration | None:
        return next(self._connection.compute.migrations(server_id=uuid), None)

    @translate_errors()
    def open_migrations(self, host: str) -> list[Migration]:
        """Returns the migrations from or to the host that have not ended."""
        found = self._connection.compute.migrations(host=host)
        return [each for each in found if each.status not in ENDED_MIGRATIONS]

    @translate_errors()
    def memory_left_to_copy(self, uuid: str) -> int | None:
        """Returns the bytes that a live migration has yet to copy, or None if that is unknown."""
        with contextlib.suppress(NotFoundException):
            for migration in self._connection.compute.server_migrations(uuid):
                return migration.memory_remaining_bytes  # type: ignore[no-any-return]
        return None

    @translate_errors()
    def migrate(self, uuid: str, host: str, is_live: bool) -> None:
        """Starts a migration. Nova checks the host with the scheduler, which may refuse it."""
        compute = self._connection.compute
        with self._starting_a_move():
            if is_live:
                compute.live_migrate_server(uuid, host=host, block_migration="auto")
            else:
                compute.migrate_server(uuid, host=host)

    @translate_errors()
    def evacuate(self, uuid: str, host: str) -> None:
        """Starts an evacuation. At our microversion, a server that was running is started again."""
        with self._starting_a_move():
            self._connection.compute.evacuate_server(uuid, host=host)

    @contextlib.contextmanager
    def _starting_a_move(self) -> Iterator[None]:
        self._renew_token()
        try:
            yield
        except HttpException as error:
            # A 500 here means that Nova tried and failed.
            # Each retry would create another migration.
            if error.status_code == HTTPStatus.INTERNAL_SERVER_ERROR:
                raise Refused(f"Nova failed to start it: {error.details!s}") from None
            raise

    @translate_errors()
    def confirm(self, uuid: str) -> None:
        self._renew_token()
        # Nova may have just confirmed it by itself, after `resize_confirm_window`.
        with contextlib.suppress(ConflictException):
            self._connection.compute.confirm_server_resize(uuid)

    def _renew_token(self) -> None:
        """Gets a fresh token, or raises ConfigError if none can be had that outlasts a move."""
        session = self._connection.session
        if not isinstance(session.auth, BaseIdentityPlugin):
            return
        session.invalidate()
        token = session.auth.get_access(session)
        # A token that is obtained with another token expires when that one does.
        is_renewable = not self._connection.config.config["auth_type"].endswith("token")
        if not is_renewable and token.will_expire_soon(LEAST_TOKEN_SECONDS):
            raise ConfigError(
                f"The token expires at {token.expires:%H:%M} UTC, and Nova needs it until a move "
                "ends. Give a newer one, or a password or an application credential."
            )

    # Names

    @translate_errors()
    def project_id(self, name: str) -> str:
        identity = ensure_service_version(self._connection.identity, "3")
        return str(_find_unique("project", name, identity.find_project).id)

    @translate_errors()
    def server_id(self, name: str) -> str:
        find = self._connection.compute.find_server
        return str(_find_unique("server", name, find, all_projects=True).id)

    @translate_errors()
    def flavor(self, name: str) -> Flavor:
        find = self._connection.compute.find_flavor
        flavor: Flavor = _find_unique("flavor", name, find, get_extra_specs=True, is_public="None")
        return flavor

    @translate_errors()
    def server_group(self, name: str) -> ServerGroup:
        find = self._connection.compute.find_server_group
        group: ServerGroup = _find_unique("server group", name, find, all_projects=True)
        return group


def _find_unique(kind: str, name: str, find: Any, **options: Any) -> Any:
    try:
        return find(name, ignore_missing=False, **options)
    except NotFoundException:
        raise InvalidRequest(f"The cloud has no {kind} named {name!r}.") from None
    except DuplicateResource:
        raise InvalidRequest(f"More than one {kind} is named {name!r}: give the id.") from None
