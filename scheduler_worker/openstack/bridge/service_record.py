"""Maintains the nova-scheduler record that `openstack compute service list` shows."""

import time
import uuid
from collections.abc import Callable

import sqlalchemy as sa
from oslo_config import cfg

from scheduler_worker.model.errors import ConfigError, SchedulerError, SchedulerUnavailable
from scheduler_worker.openstack.bridge import tables
from scheduler_worker.openstack.bridge.database import Database, db_time
from scheduler_worker.openstack.bridge.databases import Databases
from scheduler_worker.openstack.bridge.periodic import RETRY_PAUSE
from scheduler_worker.openstack.bridge.servicegroup import ServiceGroup

BINARY = "nova-scheduler"
# nova-conductor calls the scheduler on this topic. Nova has no option to change it.
TOPIC = "scheduler"

_service = tables.services.c


class ServiceRecord:
    """Keeps the service up for as long as a worker answers calls.

    `call_worker` must raise SchedulerError if none does. Run `learn_version` and `beat` on a thread
    each, so that a dead cell delays no heartbeat.
    """

    def __init__(
        self,
        conf: cfg.ConfigOpts,
        database: Database,
        servicegroup: ServiceGroup,
        call_worker: Callable[[], object],
    ) -> None:
        self._host: str = conf.host
        self._interval: float = conf.report_interval
        self._database = database
        self._servicegroup = servicegroup
        self._call_worker = call_worker
        self._version: int | None = None

    def learn_version(self, databases: Databases) -> float:
        """Adopts nova-conductor's service version, and returns the seconds until the next check.

        If our record had a higher version, Nova's own scheduler would refuse to start.
        """
        version = _conductor_version(self._database)
        # Without a super-conductor, the conductors' records are in the cells.
        for cell in () if version else databases.cells():
            try:
                version = version or _conductor_version(databases.of(cell))
            except (ConfigError, SchedulerUnavailable):
                continue  # The cell's reader logs the error.
        if not version:
            raise SchedulerUnavailable("No nova-conductor has a service record.")
        self._version = version
        return self._interval

    def beat(self) -> float:
        """Records a heartbeat if a worker answers, and returns the seconds until the next one."""
        if self._version is None:
            return RETRY_PAUSE
        try:
            self._call_worker()
        except SchedulerError as error:
            raise SchedulerUnavailable(f"It goes down unless a worker answers. {error}") from None
        self._save(self._version)
        self._servicegroup.beat(TOPIC, self._host)
        return self._interval

    def _save(self, version: int) -> None:
        now = db_time(time.time())
        identity = {"host": self._host, "binary": BINARY, "deleted": 0}
        state = {"version": version, "last_seen_up": now, "updated_at": now}
        update = tables.services.update().filter_by(**identity)
        with self._database.connect() as connection:
            count = _service.report_count + 1
            if not connection.execute(update.values(report_count=count, **state)).rowcount:
                new = {"uuid": str(uuid.uuid4()), "topic": TOPIC, "created_at": now}
                flags = {"disabled": False, "forced_down": False}
                row = identity | state | new | flags | {"report_count": 1}
                connection.execute(tables.services.insert().values(row))


def _conductor_version(database: Database) -> int | None:
    with database.connect() as connection:
        return conductor_version(connection)


def conductor_version(connection: sa.Connection) -> int | None:
    """Returns the highest version, since records of retired conductors keep their old ones."""
    statement = sa.select(sa.func.max(_service.version)).where(
        _service.binary == "nova-conductor", _service.deleted == 0
    )
    version: int | None = connection.scalar(statement)
    return version


def live_schedulers(database: Database, servicegroup: ServiceGroup) -> set[str]:
    """Returns the hosts whose nova-scheduler service is up, whether Nova or a bridge runs it."""
    statement = tables.services.select().filter_by(binary=BINARY, deleted=0, disabled=False)
    with database.connect() as connection:
        return servicegroup.hosts_up(connection.execute(statement).all())
