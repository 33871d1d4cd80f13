"""The Python environment of each OpenStack release, with nothing of ours in it.

packages/ pins Nova, Placement and their libraries, at versions of that release's time.
"""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

from tests.support.servers import find_program

# The version of Python for each. None: the one that runs the tests.
PYTHONS = {
    "yoga": "3.10",
    "2023.1": "3.10",
    "2024.1": "3.10",
    "2025.1": "3.12",
    "2025.2": "3.12",
    "2026.1": "3.12",
    "34": None,
}
OLDEST, *_, LATEST = PYTHONS
_FOLDER = Path(__file__).parents[2] / ".tox/openstack"


def python_of(release):
    """Of a release, or of "keystone". Makes the environment if need be. Raises NotInstalled."""
    packages = Path(__file__).with_name("packages") / f"{release}.txt"
    folder = _FOLDER / release
    python, installed = folder / "bin/python", folder / packages.name
    _FOLDER.mkdir(parents=True, exist_ok=True)
    # Two tox environments may want the same release at once.
    with (_FOLDER / f"{release}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (
            python.exists() and installed.exists() and installed.read_text() == packages.read_text()
        ):
            uv = find_program("uv", str(Path(sys.executable).parent))
            for step in (
                ["venv", "--clear", "--python", _interpreter(PYTHONS.get(release)), folder],
                ["pip", "install", "--no-deps", "--python", python, "--requirements", packages],
            ):
                subprocess.run([uv, "--quiet", *step], check=True)
            installed.write_text(packages.read_text())
    return python


def _interpreter(version):
    if version is None:
        return sys.executable
    pyenv = os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")
    return find_program(f"python{version}", f"{pyenv}/versions/{version}.*/bin")
