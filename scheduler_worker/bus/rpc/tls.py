"""TLS on the way to the broker."""

import copy
import os
import ssl
from collections.abc import Iterator, Mapping
from typing import Any

import kombu.transport
from kombu.transport import pyamqp

# The options that name files, and py-amqp's word for each.
_FILES = {"ssl_ca_file": "ca_certs", "ssl_cert_file": "certfile", "ssl_key_file": "keyfile"}
_PROTOCOLS = {
    name.lower(): protocol
    for name in ("SSLv23", "TLSv1", "TLSv1_1", "TLSv1_2")
    if (protocol := getattr(ssl, f"PROTOCOL_{name}", None))
}


def faults(options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields the name of each bad `[oslo_messaging_rabbit]` option, and what is wrong with it."""
    if not options["ssl"]:
        return
    if (version := options["ssl_version"]) and version.lower() not in _PROTOCOLS:
        yield "ssl_version", f"{version!r} is not valid: use TLSv1_2, or leave it out"
    for name in _FILES:
        if options[name] and not os.access(options[name], os.R_OK):
            yield name, f"cannot read {options[name]!r}"


def settings(options: Mapping[str, Any], hostnames: list[str]) -> dict[str, Any] | bool:
    """kombu's `ssl` argument, as oslo.messaging makes it from the same options."""
    if not options["ssl"]:
        return False
    tls = {key: options[name] for name, key in _FILES.items() if options[name]}
    if version := options["ssl_version"]:
        tls["ssl_version"] = _PROTOCOLS[version.lower()]
    for bound in "tls_minimum_version", "tls_maximum_version":
        if options[bound]:
            tls[bound] = ssl.TLSVersion[f"TLSv{options[bound].replace('.', '_')}"]
    if "ca_certs" in tls:
        tls["cert_reqs"] = ssl.CERT_REQUIRED
        # Given None, kombu checks the name of the broker that it is connecting to.
        tls["server_hostname"] = hostnames[0] if len(hostnames) == 1 else None
    return tls or True


class ClusterTransport(pyamqp.Transport):
    """Checks each broker of a cluster against its own name.

    kombu writes the name of the first broker that it tries into the connection's TLS settings. If
    that broker goes down, the certificates of all the others would be refused.
    """

    def establish_connection(self) -> Any:
        connection: Any = self.client
        shared = connection.ssl
        connection.ssl = copy.copy(shared)
        try:
            return super().establish_connection()  # type: ignore[no-untyped-call]
        finally:
            connection.ssl = shared


# oslo.messaging makes its own connections, so this table is the only way to reach them.
kombu.transport.TRANSPORT_ALIASES["amqp"] = f"{__name__}:{ClusterTransport.__name__}"
