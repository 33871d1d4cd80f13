"""Certificates that are made for one test run."""

import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.support.servers import find_program


class Certificate(NamedTuple):
    path: Path
    key_path: Path


def certificate(directory, name, *, valid_for=None, issuer=None):
    """`valid_for` is as in `DNS:localhost`. With no `issuer`, it is a self-signed authority."""
    made = Certificate(directory / f"{name}.pem", directory / f"{name}.key")
    command = [find_program("openssl"), "req", "-x509", "-subj", f"/CN={name}", "-days", "2"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-out", made.path, "-keyout", made.key_path]
    if valid_for:
        command += ["-addext", f"subjectAltName={valid_for}"]
    if issuer:
        command += ["-CA", issuer.path, "-CAkey", issuer.key_path]
        command += ["-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(command, check=True, capture_output=True)
    return made
