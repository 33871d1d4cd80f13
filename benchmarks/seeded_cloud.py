"""Fills a test cloud's databases with many like hosts, each with its instances and allocations."""

from scheduler_worker.model.report import FLAT_FIGURES
from tests.nova.cloud.seeding import Database, Providers
from tests.nova.cloud.settings import PROJECT, uuid_of
from tests.support import wire

INSTANCES_PER_HOST = 20
HELD = {"VCPU": 1, "MEMORY_MB": 1024, "DISK_GB": 10}
INVENTORIES = {
    "VCPU": {"total": 16, "allocation_ratio": 4.0},
    "PCPU": 16,
    "MEMORY_MB": {"total": 65536, "reserved": 512},
    "DISK_GB": 1000,
}


def seed(cloud, hosts):
    recorded = wire.load("allocation_candidates")["response"]["provider_summaries"].values()
    traits = max((summary["traits"] for summary in recorded), key=len)
    Providers(cloud.placement).add(hosts[0], INVENTORIES, traits)
    copy_provider(Database(cloud.databases["placement"]), hosts)
    cell = Database(cloud.databases["cell1"])
    usage = {
        f"{column}_used": INSTANCES_PER_HOST * HELD[name] for name, column in FLAT_FIGURES.items()
    }
    cell.add_node(hosts[0], **usage)
    copy_node(cell, hosts)
    api = Database(cloud.databases["api"])
    [mapping] = api.rows("cell_mappings", name="cell1")
    api.insert_many("host_mappings", [{"host": host, "cell_id": mapping.id} for host in hosts])
    common = {"project_id": PROJECT, "instance_type_id": 1, "vm_state": "active", "deleted": 0}
    cell.insert_many(
        "instances",
        [
            common | {"uuid": instance, "host": host, "node": host}
            for host in hosts
            for instance in instances_on(host)
        ],
    )
    allocate(cloud, hosts)


def copy_provider(placement, hosts):
    """The first host's, for the others. Through the API they would take minutes."""
    [provider] = placement.rows("resource_providers")
    ids = dict(enumerate(hosts[1:], provider.id + 1))
    placement.insert_many(
        "resource_providers",
        [
            provider._asdict() | {"id": id, "root_provider_id": id, "name": x, "uuid": uuid_of(x)}
            for id, x in ids.items()
        ],
    )
    for table in ("inventories", "resource_provider_traits"):
        rows = [
            {k: v for k, v in row._asdict().items() if k != "id"} for row in placement.rows(table)
        ]
        placement.insert_many(table, [x | {"resource_provider_id": id} for id in ids for x in rows])


def copy_node(cell, hosts):
    [service], [node] = cell.rows("services", host=hosts[0]), cell.rows("compute_nodes")
    services, nodes = [], []
    for id, host in enumerate(hosts[1:], service.id + 1):
        own = {"id": id, "host": host, "uuid": uuid_of(host)}
        services.append(service._asdict() | own)
        nodes.append(node._asdict() | own | {"service_id": id, "hypervisor_hostname": host})
    cell.insert_many("services", services)
    cell.insert_many("compute_nodes", nodes)


def forget_new_allocations(cloud):
    """Leaves Placement as it was seeded. The seeded UUIDs are of version 5, and others of 4."""
    Database(cloud.databases["placement"]).execute(
        "DELETE allocations, consumers FROM consumers JOIN allocations ON consumer_id = uuid "
        "WHERE SUBSTR(uuid, 15, 1) = '4'"
    )


def instances_on(host):
    return [uuid_of(f"{host}-{number}") for number in range(INSTANCES_PER_HOST)]


def allocate(cloud, hosts):
    """Copies of one real allocation. Through the API they would take a quarter of an hour."""
    placement = Database(cloud.databases["placement"])
    model = Providers(cloud.placement).allocate(**{hosts[0]: HELD})
    [consumer] = placement.rows("consumers", uuid=model)
    shares = placement.rows("allocations", consumer_id=model)
    cloud.placement("DELETE", f"/allocations/{model}")
    consumers, allocations = [], []
    for provider in placement.rows("resource_providers"):
        for instance in instances_on(provider.name):
            consumers.append(consumer._asdict() | {"id": None, "uuid": instance})
            own = {"id": None, "consumer_id": instance, "resource_provider_id": provider.id}
            allocations += [share._asdict() | own for share in shares]
    placement.insert_many("consumers", consumers)
    placement.insert_many("allocations", allocations)
