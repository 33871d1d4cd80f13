"""The cloud's fixed identities and its config files. There is no Keystone: all are admins."""

import json
import uuid

from tests.support.servers import LOOPBACK

PROJECT, USER = "a" * 32, "b" * 32
IMAGE = "11111111-1111-4111-8111-111111111111"
PCI_CARD = {"vendor_id": "8086", "product_id": "1520"}


def uuid_of(name):
    """The UUID of a node or provider, so that tests can speak in names."""
    return str(uuid.uuid5(uuid.NAMESPACE_DNS, name))


def endpoint(url):
    """A keystoneauth section for a service at a known address."""
    return {"auth_type": "admin_token", "token": "admin", "endpoint": url, "endpoint_override": url}


def _database(url):
    return {"connection": url, "sqlite_synchronous": False}


def placement_conf(database_url):
    return {
        "DEFAULT": {"log_options": False},
        "api": {"auth_strategy": "noauth2"},
        "placement_database": _database(database_url) | {"sync_on_startup": True},
    }


def nova_conf(directory, transport_url, databases, placement_url, stub_url):
    """Every address is given, so that no client falls back to a default one."""
    return {
        "DEFAULT": {
            "transport_url": transport_url,
            "host": "controller",
            "my_ip": LOOPBACK,
            "console_host": LOOPBACK,
            "state_path": directory,
            "log_options": False,
            "compute_driver": "fake.Hypervisor",
        },
        "api_database": _database(databases["api"]),
        "database": _database(databases["cell1"]),
        "oslo_concurrency": {"lock_path": directory / "locks"},
        "conductor": {"workers": 1},
        "scheduler": {"workers": 1},
        "quota": {"driver": "nova.quota.NoopQuotaDriver"},
        "pci": {
            # Yoga knows only this name. Later releases still take it for `device_spec`.
            "passthrough_whitelist": json.dumps(PCI_CARD),
            "alias": json.dumps(PCI_CARD | {"name": "card", "device_type": "type-PCI"}),
        },
        "vnc": {"enabled": False},
        "placement": endpoint(placement_url),
        "neutron": endpoint(stub_url),
        "cinder": {
            "auth_type": "admin_token",
            "token": "admin",
            "endpoint": stub_url,
            "endpoint_template": f"{stub_url}/v3",
        },
        "barbican": {"auth_endpoint": stub_url, "barbican_endpoint": stub_url},
        **{
            service: {"endpoint_override": stub_url}
            for service in ("glance", "keystone", "cyborg", "manila")
        },
    }
