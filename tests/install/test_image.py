"""Buildah builds the Containerfile on stand-ins for Nova's images, made of this machine's files.

A stand-in has a shell, a Python and a `nova-scheduler` that only says which Python runs it. The
Python that uv would download is the one that runs these tests, served from a file.
"""

import json
import os
import platform
import re
import shutil
import ssl
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

TOP = Path(__file__).parents[2]
OURS = "/opt/scheduler-worker"
NOVA_UID = 42436
THIS_VERSION = "{}.{}".format(*sys.version_info)
PROGRAMS = ("sh", "cat", "chmod", "cp", "find", "id", "ln", "mkdir", "mktemp", "mv")
# A manylinux wheel may expect these of any system.
LIBRARIES = r"/\S+/lib(?:dl|gcc_s|m|pthread|resolv|rt|stdc\+\+|util|z)\.so\.\d+$"
UNNEEDED = shutil.ignore_patterns("__pycache__", "config-*", "idlelib", "site-packages", "test")
NOVA_CONF = "[DEFAULT]\ntransport_url = rabbit://broker.invalid/\n"
NOVA_SCHEDULER = "#!{}/python3\nimport sys\nprint('Nova in', sys.prefix)\n"


class Layout(NamedTuple):
    has_old_python: bool
    bin: str
    uid: int


LAYOUTS = {
    "venv-on-python-3.10": Layout(True, "/var/lib/kolla/venv/bin", NOVA_UID),
    "packages-without-pip": Layout(False, "/usr/bin", 0),
}


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def require(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def old_python():
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = next(pyenv.glob("versions/3.10.*/bin/python3.10"), None) or shutil.which("python3.10")
    require(found, "there is no Python 3.10 in pyenv or on PATH")
    return found


def locate(python):
    """Returns the real executable and the standard library."""
    question = "import os, sys; print(sys.executable); print(os.path.dirname(os.__file__))"
    return [Path(line).resolve() for line in run(python, "-c", question).splitlines()]


def inside(root, path):
    """Returns the place of an absolute path in the root, whose folder then exists."""
    place = root / Path(path).relative_to("/")
    place.parent.mkdir(parents=True, exist_ok=True)
    return place


def add_libraries(root, *binaries):
    for path in set(re.findall(r"(/\S+) \(0x", run("ldd", *binaries))):
        shutil.copy(path, inside(root, path))


def add_system(root):
    for folder in "bin", "lib", "lib64":
        (root / "usr" / folder).mkdir(parents=True)
        (root / folder).symlink_to(f"usr/{folder}")
    for folder in "tmp", "var/tmp":
        (root / folder).mkdir(parents=True)
        (root / folder).chmod(0o1777)
    programs = [shutil.which(name) for name in PROGRAMS]
    for path in programs:
        shutil.copy(path, root / "usr/bin")
    libraries = re.findall(LIBRARIES, run("/sbin/ldconfig", "-p"), re.MULTILINE)
    for path in libraries:
        shutil.copy(path, inside(root, path))
    add_libraries(root, *programs)
    shutil.copy(ssl.get_default_verify_paths().cafile, inside(root, "/etc/ssl/cert.pem"))
    (root / "etc/passwd").write_text(f"root:x:0:0::/tmp:\nnova:x:{NOVA_UID}:{NOVA_UID}::/:\n")
    inside(root, "/etc/nova/nova.conf").write_text(NOVA_CONF)


def add_python(root, python):
    executable, library = locate(python)
    shutil.copy(executable, inside(root, executable))
    shutil.copytree(library, inside(root, library), ignore=UNNEEDED)
    add_libraries(root, executable, *library.glob("lib-dynload/*.so"))
    # Debian keeps the pip of a new venv here.
    for wheel in Path("/usr/share/python-wheels").glob("*.whl"):
        shutil.copy(wheel, inside(root, wheel))
    (root / "usr/bin/python3").symlink_to(executable)


def add_download(root):
    """Packs this Python as uv's builds are packed, and lists it as the only one to be had."""
    executable, library = locate(sys.executable)
    add_libraries(root, executable, *library.glob("lib-dynload/*.so"))
    with tarfile.open(root / "python.tar.gz", "w:gz", compresslevel=1, dereference=True) as packed:
        packed.add(executable, f"python/bin/python{THIS_VERSION}")
        packed.add(
            library,
            f"python/lib/python{THIS_VERSION}",
            filter=lambda each: None if UNNEEDED("", [Path(each.name).name]) else each,
        )
    build = dict(zip(("major", "minor", "patch"), sys.version_info, strict=False)) | {
        "name": "cpython",
        "os": "linux",
        "libc": "gnu",
        "arch": {"family": platform.machine(), "variant": None},
        "url": "file:///python.tar.gz",
    }
    (root / "downloads.json").write_text(json.dumps({"stand-in": build}))


class Image:
    """Ours, on a stand-in for Nova's. All that Buildah stores is in `directory`."""

    def __init__(self, directory, layout):
        self.directory, self.layout = directory, layout
        self._build_stand_in()
        self.build("nova", "ours")
        self._container = self.buildah("from", "--pull-never", "localhost/ours").strip()

    def buildah(self, *arguments):
        store = f"--root={self.directory}/store", f"--runroot={self.directory}/run"
        return run("buildah", *store, "--storage-driver=vfs", *arguments)

    def build(self, base, tag):
        values = [f"NOVA_IMAGE=localhost/{base}", f"OWN_PYTHON={THIS_VERSION}"]
        values += {"PIP_INDEX_URL"} & set(os.environ)  # With no value, it takes ours.
        self._build(tag, *(f"--build-arg={each}" for each in values), TOP)

    def run(self, *command, user=None):
        as_user = [f"--user={user}"] if user else []
        return self.buildah("run", "--isolation=chroot", *as_user, self._container, *command)

    def _build(self, tag, *arguments):
        self.buildah("build", "--isolation=chroot", "--pull-never", f"--tag={tag}", *arguments)

    def _build_stand_in(self):
        context = self.directory / "context"
        root, folder = context / "root", self.layout.bin
        add_system(root)
        add_python(root, old_python() if self.layout.has_old_python else sys.executable)
        if self.layout.has_old_python:
            add_download(root)
        script = inside(root, f"{folder}/nova-scheduler")
        script.write_text(NOVA_SCHEDULER.format(folder))
        script.chmod(0o755)
        steps = [
            "FROM scratch",
            "COPY root/ /",
            f"ENV PATH={folder}:/usr/local/bin:/usr/bin:/bin",
            "ENV SSL_CERT_FILE=/etc/ssl/cert.pem PIP_CERT=/etc/ssl/cert.pem",
            "ENV UV_PYTHON_DOWNLOADS_JSON_URL=/downloads.json",
            f"RUN /usr/bin/python3 -Bm venv {Path(folder).parent}" if "venv" in folder else "",
            "USER nova" if self.layout.uid else "",
            'CMD ["start-nova"]',
        ]
        (context / "Containerfile").write_text("\n".join(steps))
        self._build("nova", context)


@pytest.fixture(scope="module", params=LAYOUTS)
def image(request, tmp_path_factory):
    require(shutil.which("buildah") and os.geteuid() == 0, "needs Buildah, and root")
    directory = tmp_path_factory.mktemp("image")
    try:
        yield Image(directory, LAYOUTS[request.param])
    finally:
        shutil.rmtree(directory)  # It holds gigabytes.


def test_the_link_runs_our_command_under_novas_name(image):
    """It ends for want of a ledger. Until it is reaped, its name can still be read."""
    watch = """
        import os, subprocess
        child = subprocess.Popen("nova-scheduler", stderr=subprocess.STDOUT)
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        print(open(f"/proc/{child.pid}/comm").read().strip(), child.wait())
    """
    *said, name_and_status = image.run("python3", "-c", textwrap.dedent(watch)).splitlines()

    assert "[ledger] connection" in said[-1]
    assert re.fullmatch(r"nova-scheduler [1-9]\d*", name_and_status)


def test_scheduler_manage_is_on_the_path(image):
    """The stand-in has no Nova in which to look for plug-ins."""
    command = "OS_NOVA_PLUGINS__PYTHON= scheduler-manage --config-file=/etc/nova/nova.conf"
    assert image.run("sh", "-c", f"{command} config check") == "No findings.\n"


def test_novas_command_and_environment_are_intact(image):
    prefix = image.run("python3", "-c", "import sys; print(sys.prefix)")
    has_ours = "import importlib.util; print(importlib.util.find_spec('oslo_config'))"

    assert not prefix.startswith(OURS)
    assert image.run("python3", "-c", has_ours) == "None\n"
    assert image.run("nova-scheduler.orig") == f"Nova in {prefix}"
    for_plugins = "$OS_NOVA_PLUGINS__PYTHON -c 'import sys; print(sys.prefix)'"
    assert image.run("sh", "-c", for_plugins) == prefix


def test_a_python_is_brought_only_if_novas_is_too_old(image):
    base = image.run(f"{OURS}/bin/python", "-c", "import sys; print(sys.base_prefix)")
    assert base.startswith(OURS) == image.layout.has_old_python


def test_it_starts_as_novas_image_does(image):
    def config(name):
        shown = image.buildah("inspect", "--type=image", f"localhost/{name}")
        return json.loads(shown)["OCIv1"]["config"]

    ours = config("ours")
    ours["Env"].remove(f"OS_NOVA_PLUGINS__PYTHON={OURS}/bin/nova-python")
    assert ours == config("nova")
    assert image.run("id", "-u") == f"{image.layout.uid}\n"


def test_a_user_who_cannot_write_has_nothing_to_compile(image):
    said = image.run("sh", "-c", "PYTHONVERBOSE=1 nova-scheduler --help 2>&1", user="nova")
    loaded = re.findall(r"^# code object from '?(/.*\.pyc?)'?$", said, re.MULTILINE)

    assert any("scheduler_worker" in path for path in loaded)
    assert [path for path in loaded if path.endswith(".py")] == []


def test_it_is_not_built_on_itself(image):
    with pytest.raises(AssertionError, match="has scheduler-worker already"):
        image.build("ours", "twice")
