"""TLS on the way to the broker."""

import os
import ssl
from collections.abc import Iterator, Mapping
from typing import Any

import kombu.transport
from kombu.transport import pyamqp

# oslo.messaging checks a broker's name only if it has an `ssl_ca_file`, but a system may keep its
# authorities in a directory. So the library gets this in place of a file, and `CheckingTransport`
# takes it out again. Any other transport finds no such file, and refuses to connect.
SYSTEM_AUTHORITIES = "<the system's authorities>"

# These are OpenSSL's codes for a certificate of another host name, and of another address.
_MISMATCHES = (62, 64)
_WRONG_NAME = "Call the broker in transport_url by a name that is in its certificate."
_NOT_TRUSTED = "Check that certificate, and that ssl_ca_file has the authority that signed it."
# The options that name files, and py-amqp's word for each.
_FILES = {"ssl_ca_file": "ca_certs", "ssl_cert_file": "certfile", "ssl_key_file": "keyfile"}
_PROTOCOLS = {
    name.lower(): protocol
    for name in ("SSLv23", "TLSv1", "TLSv1_1", "TLSv1_2")
    if (protocol := getattr(ssl, f"PROTOCOL_{name}", None))
}


def needs_system_authorities(ca_file: str | None, version: str | None) -> bool:
    """An operator who wants only the signature checked sets `ssl_ca_file` to nothing.

    That does not count beside an `ssl_version`, with which the library would check nothing at all.
    """
    return ca_file is None or (not ca_file and bool(version))


def faults(options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields the name of each bad `[oslo_messaging_rabbit]` option, and what is wrong with it."""
    if not options["ssl"]:
        return
    if (version := options["ssl_version"]) and version.lower() not in _PROTOCOLS:
        yield "ssl_version", f"{version!r} is not valid: use TLSv1_2, or leave it out"
    for name in _FILES:
        if (path := options[name]) and path != SYSTEM_AUTHORITIES and not os.access(path, os.R_OK):
            yield name, f"cannot read {path!r}"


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


class CheckingTransport(pyamqp.Transport):
    """Checks each broker against its own name, and says what to do about one that is refused."""

    def establish_connection(self) -> Any:
        connection: Any = self.client
        # kombu writes the name of the first broker that it tries into the TLS settings. If that
        # broker went down, the certificates of all the others would be refused. So it gets a copy.
        if isinstance(shared := connection.ssl, dict):
            connection.ssl = dict(shared)
            if shared.get("ca_certs") == SYSTEM_AUTHORITIES:
                del connection.ssl["ca_certs"]  # With no file, py-amqp loads the system's.
        try:
            return super().establish_connection()  # type: ignore[no-untyped-call]
        except ssl.SSLCertVerificationError as error:
            advice = _WRONG_NAME if error.verify_code in _MISMATCHES else _NOT_TRUSTED
            reason = error.verify_message.removesuffix(".")
            error.strerror = f"The broker's certificate is refused: {reason}. {advice}"
            raise
        finally:
            connection.ssl = shared


# oslo.messaging makes its own connections, so this table is the only way to reach them.
kombu.transport.TRANSPORT_ALIASES["amqp"] = f"{__name__}:{CheckingTransport.__name__}"
