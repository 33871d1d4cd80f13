"""Runs the manual's examples that need no Nova on a worker, and compares what they print.

`$ cat FILE` and a code block's `:name:` make that file. The page's ini blocks are the config.
tests/practice runs the other pages.
"""

import itertools
import re
import shlex
from pathlib import Path

import pytest

from scheduler_worker.client import Client, NoValidHost, Publisher
from scheduler_worker.cmd.manage import Manage
from tests.support.builders import report
from tests.support.manage import manage
from tests.support.manual import PAGES, blocks, examples
from tests.support.processes import Daemon
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import wait_until

GUIDES = [
    *("without-nova", "spreading-over-racks", "spare-pool", "simulating"),
    *("reference/history", "reference/holds", "reference/reserve", "reference/what-if"),
]
NOT_JOBS = {"README", "index", "overview", "changelog", "how-it-works", "comparison"}
JOBS = [page for page in PAGES if "/" not in page and page not in NOT_JOBS]
REFUSED = "6f1c2a9e-53b7-4d08-9a41-7e0c8d2b35f6"
PLACED = "884b382a-6d1e-4f0b-8c55-2a9e7b3f41d0"


def words_of(example):
    """Of a pipeline, those of the last command."""
    return shlex.split(example.command.rpartition("| ")[2], comments=True)


def arguments(words):
    own = itertools.takewhile(lambda word: word not in (">", "&&"), words[1:])
    return [word for word in own if word != "$OPTIONS"]


def guest(name, gigabytes, **more):
    return {"uuid": name, "request": {"vcpus": 2, "memory_mb": 1024 * gigabytes}, **more}


def fleet():
    guests = {
        1: [guest("web-3", 8)],
        2: [guest("db-1", 64), guest("render-1", 8, features=["pci_device"])],
        3: [guest("cache-2", 16)],
        **{number: [guest(f"app-{number}", 72)] for number in (4, 5, 6, 7, 8)},
    }
    for number in range(1, 13):
        running = guests.get(number, [])
        yield report(
            f"cn-{number}",
            vcpus=64,
            memory_mb=131072,
            local_gb=2000,
            vcpus_used=2 * len(running),
            memory_mb_used=sum(each["request"]["memory_mb"] for each in running),
            instances=running,
            enabled=number != 12,
            disabled_reason="replacing a fan" if number == 12 else None,
            labels={
                "rack": f"r{(number + 1) // 2}",
                "availability_zone": "west" if number in (9, 10, 11) else "east",
            },
        )


@pytest.mark.parametrize("page", PAGES)
def test_each_command_has_flags_that_exist(page, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda program: program)  # The reader writes the hooks.
    for words in map(words_of, examples(page)):
        if words[0] == "scheduler-manage" and "--version" not in words:
            app = Manage()
            _, rest = app.parser.parse_known_args(arguments(words))
            command, name, rest = app.command_manager.find_command(rest)
            command(app, None).get_parser(name).parse_args(rest)


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_prints_what_it_shows(page, shared_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "json", "yaml"):
        if block.name:
            Path(block.name).write_text(block.text)
    config = "".join(each.text for each in blocks(page, "ini") if "example.org" not in each.text)
    Path("page.conf").write_text(config.replace("/etc/scheduler-worker", str(tmp_path)))
    with (
        shared_server(RabbitMQ).virtual_host() as url,
        Daemon("scheduler-worker", tmp_path, url, args=["--config-file", "page.conf"]) as worker,
        Publisher(url) as publisher,
        Client(url) as client,
    ):
        publisher.publish(fleet())
        wait_until(lambda: client.status()["hosts"] == 12)
        client.select(vcpus=2, memory_mb=4096, instance_uuids=[PLACED])
        client.release([PLACED])
        with pytest.raises(NoValidHost):
            client.select(
                vcpus=8, memory_mb=126976, availability_zone="east", instance_uuids=[REFUSED]
            )
        wait_until(lambda: client.why(REFUSED))
        run(page, "--config-file", "page.conf", "--config-file", worker.config_path)


def run(page, *options):
    for example in examples(page):
        words = words_of(example)
        if words[0] == "cat":
            Path(words[1]).write_text(example.shown)
        elif words[0] == "scheduler-manage":
            status, out, err = manage(*options, *arguments(words))
            assert status == example.status, f"{words}: {out}{err}"
            assert example.matches(out), f"{words}: {out}{err}"


@pytest.mark.parametrize("page", JOBS)
def test_a_job_ends_with_how_to_check_it(page):
    assert re.findall(r"^(.*)\n-{4,}$", PAGES[page], re.M)[-1] == "Check it"
