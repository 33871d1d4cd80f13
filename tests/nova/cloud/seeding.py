"""Hosts with no nova-compute behind them, written straight into Placement and Nova's databases."""

import uuid
from datetime import UTC, datetime

import sqlalchemy as sa

from tests.nova.cloud.settings import PROJECT, USER, uuid_of
from tests.support import wire

BASIC = {"VCPU": 16, "MEMORY_MB": 16384, "DISK_GB": 1000}


def utcnow():
    return datetime.now(UTC).replace(tzinfo=None)


class Providers:
    """Placement's contents, by provider name."""

    def __init__(self, api):
        self.api = api

    def add(self, name, inventories=BASIC, traits=(), parent=None):
        """An inventory is a total, or Placement's own form."""
        provider = {"name": name, "uuid": uuid_of(name)}
        if parent:
            provider["parent_provider_uuid"] = uuid_of(parent)
        self.api("POST", "/resource_providers", provider)
        for kind, names in (("resource_classes", inventories), ("traits", traits)):
            for custom in (each for each in names if each.startswith("CUSTOM_")):
                self.api("PUT", f"/{kind}/{custom}")
        resource_usage = {
            k: v if isinstance(v, dict) else {"total": v} for k, v in inventories.items()
        }
        self.set(name, "inventories", resource_usage, generation=0)
        if traits:
            self.set(name, "traits", list(traits))

    def set(self, name, aspect, value, generation=None):
        path = f"/resource_providers/{uuid_of(name)}"
        if generation is None:
            generation = self.api("GET", path)["generation"]
        self.api(
            "PUT", f"{path}/{aspect}", {aspect: value, "resource_provider_generation": generation}
        )

    def allocate(self, consumer=None, **resources_by_provider):
        consumer = consumer or str(uuid.uuid4())
        body = {
            "allocations": {
                uuid_of(name): {"resources": held} for name, held in resources_by_provider.items()
            },
            "consumer_generation": None,
            "consumer_type": "INSTANCE",
            "project_id": PROJECT,
            "user_id": USER,
        }
        self.api("PUT", f"/allocations/{consumer}", body)
        return consumer

    def held_by(self, consumer):
        allocations = self.api("GET", f"/allocations/{consumer}")["allocations"]
        names = {provider["uuid"]: provider["name"] for provider in self._all()}
        return {names[provider]: held["resources"] for provider, held in allocations.items()}

    def consumers(self):
        paths = (f"/resource_providers/{provider['uuid']}/allocations" for provider in self._all())
        return {consumer for path in paths for consumer in self.api("GET", path)["allocations"]}

    def clear(self):
        for consumer in self.consumers():
            self.api("DELETE", f"/allocations/{consumer}")
        while left := self._all():
            for leaf in {x["uuid"] for x in left} - {x["parent_provider_uuid"] for x in left}:
                self.api("DELETE", f"/resource_providers/{leaf}")

    def _all(self):
        return self.api("GET", "/resource_providers")["resource_providers"]


class Database:
    """One of Nova's databases. Rows are stamped as Nova stamps them."""

    def __init__(self, url):
        self.engine = sa.create_engine(url, poolclass=sa.NullPool)
        self._metadata = sa.MetaData()

    def insert(self, table_name, **values):
        table = self._table(table_name)
        defaults = {"created_at": utcnow()} | ({"deleted": 0} if "deleted" in table.c else {})
        return self.execute(table.insert().values(defaults | values)).inserted_primary_key[0]

    def insert_many(self, table_name, rows):
        """Rows as they are."""
        with self.engine.begin() as connection:
            connection.execute(self._table(table_name).insert(), rows)

    def update(self, table_name, where, **values):
        statement = self._table(table_name).update().filter_by(**where)
        assert self.execute(statement.values({"updated_at": utcnow()} | values)).rowcount

    def rows(self, table_name, **where):
        with self.engine.connect() as connection:
            return connection.execute(self._table(table_name).select().filter_by(**where)).all()

    def execute(self, statement):
        with self.engine.begin() as connection:
            return connection.execute(
                sa.text(statement) if isinstance(statement, str) else statement
            )

    def add_node(self, host, **columns):
        """An empty copy of the recorded compute node, with its service."""
        recorded = wire.load("compute_node")
        stamps = ("id", "created_at", "updated_at", "last_seen_up")
        service, node = (
            {name: value for name, value in recorded[table].items() if name not in stamps}
            for table in ("services", "compute_nodes")
        )
        service |= {"host": host, "uuid": str(uuid.uuid4()), "last_seen_up": utcnow()}
        node |= {
            "service_id": self.insert("services", **service),
            "host": host,
            "hypervisor_hostname": host,
            "uuid": uuid_of(host),
            "stats": "{}",
            "free_ram_mb": node["memory_mb"],
            "free_disk_gb": node["local_gb"],
            **dict.fromkeys(("vcpus_used", "memory_mb_used", "local_gb_used", "running_vms"), 0),
        }
        self.insert("compute_nodes", **node | columns)

    def add_instance(self, host, **columns):
        instance = {
            "uuid": str(uuid.uuid4()),
            "host": host,
            "node": host,
            "project_id": PROJECT,
            "instance_type_id": 1,
            "vm_state": "active",
            "updated_at": utcnow(),
        } | columns
        self.insert("instances", **instance)
        return instance["uuid"]

    def _table(self, name):
        return sa.Table(name, self._metadata, autoload_with=self.engine, resolve_fks=False)
