"""The other things that a user can ask of nova-api, on the cloud of the latest release."""

import uuid

import pytest

from tests.releases.admin import HOST, SMALL
from tests.releases.environments import LATEST
from tests.support.manage import manage
from tests.support.waiting import wait_until

RELEASE = LATEST


def test_multi_create(admin):
    admin.delete_servers()  # or one host may be the emptiest by far
    servers = admin.boot_many(3)
    assert len({server[HOST] for server in servers}) > 1
    for server in servers:
        assert admin.held_by(server["id"]) == {server[HOST]: SMALL}


def test_zone(admin):
    zone = {"aggregate": {"name": "east", "availability_zone": "east"}}
    path = "/os-aggregates/{id}".format_map(admin.nova("POST", "/os-aggregates", zone)["aggregate"])
    admin.delete_servers()  # Nova lets only an empty host change its zone
    admin.nova("POST", f"{path}/action", {"add_host": {"host": "compute3"}})

    servers = admin.boot_many(2, availability_zone="east")

    assert [admin.held_by(server["id"]) for server in servers] == [{"compute3": SMALL}] * 2
    admin.delete_servers()
    admin.nova("POST", f"{path}/action", {"remove_host": {"host": "compute3"}})


@pytest.mark.parametrize("verb", ["set", "delete"])
def test_aggregates_are_left_to_nova(admin, verb):
    status, _, err = manage("--config-file", admin.cloud.conf_path, "aggregate", verb, "east")
    assert status != 0
    assert "openstack aggregate" in err


def test_a_child_providers_resource_with_no_group(admin):
    specs = {"resources:CUSTOM_WIDGET": "1", "trait:CUSTOM_BLUE": "required"}
    server = admin.boot(admin.flavor(specs))
    host = server[HOST]
    assert admin.held_by(server["id"]) == {host: SMALL, f"{host}_blue": {"CUSTOM_WIDGET": 1}}


def test_boot_from_volume(admin):
    volume = {
        "uuid": str(uuid.uuid4()),
        "source_type": "volume",
        "destination_type": "volume",
        "boot_index": 0,
    }
    server = admin.boot(imageRef="", block_device_mapping_v2=[volume])
    assert admin.held_by(server["id"]) == {server[HOST]: {"VCPU": 2, "MEMORY_MB": 1024}}


def test_cold_migration(admin):
    before = admin.boot()
    server = admin.confirm_resize(admin.act(before, "migrate", status="VERIFY_RESIZE"))
    assert server[HOST] != before[HOST]
    assert admin.held_by(server["id"]) == {server[HOST]: SMALL}


def test_rebuild(admin):
    before, image = admin.boot(), str(uuid.uuid4())
    server = admin.act(before, "rebuild", {"imageRef": image})
    assert server["image"]["id"] == image
    assert admin.held_by(server["id"]) == {before[HOST]: SMALL}


def test_unshelve(admin):
    server = admin.shelve(admin.boot())

    server = admin.act(server, "unshelve")

    assert admin.held_by(server["id"]) == {server[HOST]: SMALL}


def test_an_impossible_flavor_shows_our_reason(admin):
    server = admin.boot(admin.flavor(ram=1 << 20), status="ERROR")
    assert server["fault"]["message"].startswith("No valid host was found. There are not enough")
    assert "MEMORY_MB" in server["fault"]["message"]
    assert admin.held_by(server["id"]) == {}


def test_evacuation(admin):
    """Last, because Nova keeps the host down until its nova-compute has been restarted."""
    before = admin.boot()
    admin.force_down(before[HOST])

    admin.act(before, "evacuate", {})
    # Nova changes the server's host only after it has made the server active.
    wait_until(lambda: admin.last_migration(before)["status"] == "done")
    server = admin.show(before)

    assert server[HOST] != before[HOST]
    # The source's share stays until its nova-compute comes back and cleans up.
    assert admin.held_by(server["id"]) == {before[HOST]: SMALL, server[HOST]: SMALL}
