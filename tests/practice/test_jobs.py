"""Types each job page of the manual into the practice cloud, as a reader would.

Every command must exit 0, or 1 if a comment says so, and must print what the page shows under it.
An ini block goes into the scheduler's config file, and a block with a name becomes that file.
"""

import configparser
import contextlib
import re
import subprocess

import pytest

from tests.practice.cloud import PracticeCloud
from tests.practice.commands import serving
from tests.support import manual
from tests.support.processes import hurry_descendants
from tests.support.servers import free_port
from tests.support.waiting import wait_until

BEFORE_THE_SWITCH = "try-it", "shadow", "switch"
AFTER_IT = [
    *("find-out-why", "seeing", "plan-a-purchase", "holds", "room-for-failures", "back-up"),
    *("upgrade", "monitoring", "troubleshooting", "hot-hosts", "empty-a-host", "dead-host"),
    "patch-the-fleet",
]
# These install software, or need another database or a timer. tools/demo has a test of its own.
NOT_HERE = re.compile(r"^(tools/|source |install |apt-get |pg_|mariadb)|pip install|\.timer")
# Any other command is tried until it passes, since news of a change takes a moment to arrive.
ONLY_ONCE = re.compile(
    r"--apply|\b(create|delete|run|suspend|resume|systemctl|practice|sqlite3)\b|>>"
)


class Terminal(contextlib.AbstractContextManager):
    """One shell, so that variables and the working directory last from command to command."""

    def __init__(self, root):
        self._output = root / "output"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._shell = subprocess.Popen(["bash", "--norc"], text=True, bufsize=1, **pipes)
        assert self.run(f"source '{root}/env'") == (0, "")

    def __exit__(self, *exc_info):
        self._shell.communicate()

    def run(self, command):
        self._shell.stdin.write(f"{{ {command}\n}} </dev/null >'{self._output}' 2>&1; echo $?\n")
        return int(self._shell.stdout.readline()), self._output.read_text()


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    with PracticeCloud(tmp_path_factory.mktemp("practice")) as cloud, serving(cloud):
        cloud.start_everything()
        yield cloud


def add_options(path, text):
    config = configparser.ConfigParser(interpolation=None)
    config.read(path)
    config.read_string(text)
    with path.open("w") as file:
        config.write(file)


def type_in(terminal, example):
    command = re.sub(r"(?<= )(?=/(etc|var/lib|srv)/)", "$CLOUD", example.command)

    def attempt():
        hurry_descendants()
        status, output = terminal.run(command)
        is_as_shown = status == example.status and example.matches(output)
        assert is_as_shown, f"$ {command}\n{output}[exit {status}]"
        return True

    if not ONLY_ONCE.search(command):
        with contextlib.suppress(TimeoutError):
            return wait_until(attempt, ignore=AssertionError)
    return attempt()


@pytest.mark.parametrize("page", [*BEFORE_THE_SWITCH, *AFTER_IT])
def test_a_job_can_be_done_as_its_page_says(page, cloud):
    cloud.reset(is_switched=page in AFTER_IT)
    config = cloud.root / "etc/scheduler-worker/scheduler-nova.conf"
    metrics_port = free_port()
    with Terminal(cloud.root) as terminal:
        for block in manual.blocks(page, "console", "ini", "yaml"):
            block = block._replace(text=block.text.replace(":9101", f":{metrics_port}"))
            if block.name:
                (cloud.root / "home" / block.name).write_text(block.text)
            elif block.language == "ini" and "example.org" not in block.text:
                add_options(config, block.text.replace(" /etc/", f" {cloud.root}/etc/"))
            elif block.language == "console":
                for example in manual.examples_in(block):
                    if not NOT_HERE.search(example.command):
                        type_in(terminal, example)


@pytest.mark.parametrize("flag", ["--hint group=", "--group "])
def test_a_server_group_is_looked_up_in_nova(cloud, flag):
    """The group has no members, so only Nova knows its policy."""
    cloud.reset(is_switched=True)
    rule = "--policy anti-affinity --rule max_server_per_host=2"
    create = f"openstack --os-compute-api-version 2.64 server group create {rule} pairs"
    with Terminal(cloud.root) as terminal:
        _, group = terminal.run(f"{create} -f value -c id")
        capacity = f"scheduler-manage capacity --flavor small {flag}{group.strip()}"
        type_in(terminal, manual.Example(f"{capacity} -f yaml -c instances", "instances: 12"))
