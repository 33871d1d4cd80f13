"""Our notification payloads against the ones that Nova builds from the same RequestSpec."""

from unittest import mock

import pytest
from nova import objects, rpc
from nova.notifications.objects.request_spec import RequestSpecPayload

from scheduler_worker.openstack import payloads
from tests.support import wire

objects.register_all()

RECORDINGS = (
    "boot multi az forced_host requested_host anti_affinity soft_affinity hints numa pci traits "
    "granular bfv resize cold_migrate live_migrate evacuate rebuild unshelve"
)


def without_change_marks(value):
    if isinstance(value, dict):
        return {k: without_change_marks(v) for k, v in value.items() if k != "nova_object.changes"}
    return [*map(without_change_marks, value)] if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("name", RECORDINGS.split())
def test_the_versioned_payload_is_novas(name, monkeypatch):
    # Nova leaves a payload empty unless it is set up to send it.
    monkeypatch.setattr(rpc, "NOTIFIER", mock.Mock())
    monkeypatch.setattr(rpc, "CONF", mock.Mock(**{"notifications.notification_format": "both"}))
    spec = objects.RequestSpec.obj_from_primitive(wire.arguments(name)["spec_obj"])
    expected = without_change_marks(RequestSpecPayload(spec).obj_to_primitive())
    assert payloads.versioned_payload(wire.arguments(name)["spec_obj"]) == expected
