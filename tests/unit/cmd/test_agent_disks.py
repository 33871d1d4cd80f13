"""What the agent charges for a disk while QEMU cannot be asked."""

import struct
from unittest import mock
from xml.etree.ElementTree import fromstring

import pytest
from oslo_utils.units import Gi

from scheduler_worker.cmd.agent import disks


@pytest.mark.parametrize(("kind", "size"), [("qcow2", 3 * Gi), ("raw", 32)])
def test_a_guest_that_is_migrating_in_is_charged_its_whole_disk(tmp_path, monkeypatch, kind, size):
    (path := tmp_path / "disk").write_bytes(struct.pack(">4s20xQ", b"QFI\xfb", 3 * Gi))
    xml = f"""<domain><devices><disk type="file" device="disk"><driver type="{kind}"/>
        <source file="{path}"/><target dev="vda"/></disk></devices></domain>"""
    monkeypatch.setattr(disks, "libvirt", libvirt := mock.Mock(libvirtError=LookupError))
    connection = libvirt.openReadOnly.return_value
    connection.storageVolLookupByPath.side_effect = LookupError("It is in no pool.")
    state = libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_MIGRATION
    connection.lookupByUUIDString.return_value.state.return_value = state

    assert disks.DiskUsageReader().measure("", {"vm": fromstring(xml)})["vm"].size == size
