"""Runs the manual's console examples on a worker, and compares what they print.

`$ cat FILE` and a code block's `:name:` make that file. The page's ini blocks are the config.
"""

import doctest
import itertools
import json
import re
import shlex
import textwrap
from pathlib import Path

import pytest

from scheduler_worker.client import Client, NoValidHost, Publisher
from scheduler_worker.cmd.manage import Manage
from tests.support.builders import report
from tests.support.manage import manage
from tests.support.processes import Daemon
from tests.support.project import TOP
from tests.support.rabbitmq import RabbitMQ
from tests.support.waiting import wait_until

PAGES = {path.stem: path.read_text() for path in (TOP / "README.rst", *TOP.glob("docs/**/*.rst"))}
GUIDES = [
    *("find-out-why", "history", "plans", "holds"),
    *("spreading-over-racks", "spare-pool", "simulating", "room-for-failures", "hot-hosts"),
    *("seeing", "plan-a-purchase"),
]
# These need Nova, an outside data set or the reader's own files. The tests of whole clouds run
# the first two, and those of ratios the last.
ONLY_PARSED = ("--apply", "shadow report", "--compare spread.conf", "simulate fleet.json")
REFUSED = "6f1c2a9e-53b7-4d08-9a41-7e0c8d2b35f6"
PLACED = "884b382a-6d1e-4f0b-8c55-2a9e7b3f41d0"


def blocks(page, language):
    found = re.findall(
        rf"^( *)\.\. code(?:-block)?:: {language}\n(?: +:name: (\S+)\n)?((?:\n|\1   .*\n)+)",
        PAGES[page],
        re.MULTILINE,
    )
    return [(name, textwrap.dedent(text).strip()) for _, name, text in found]


def examples(page):
    """Each command's words, and the output under it."""
    for _, text in blocks(page, "console"):
        for example in re.split(r"^[$#] ", text.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
            line, _, output = example.partition("\n")
            yield shlex.split(line.rpartition("| ")[2], comments=True), output


def arguments(words):
    own = itertools.takewhile(lambda word: word not in (">", "&&"), words[1:])
    return [word for word in own if word != "$OPTIONS"]


def guest(name, gigabytes, **more):
    return {"uuid": name, "request": {"vcpus": 2, "memory_mb": 1024 * gigabytes}, **more}


def fleet(with_load):
    guests = {
        1: [guest("web-3", 8)],
        2: [guest("db-1", 64), guest("render-1", 8, features=["pci_device"])],
        3: [guest("cache-2", 16)],
        **{number: [guest(f"app-{number}", 72)] for number in (4, 5, 6, 7, 8)},
    }
    for number in range(1, 13):
        running = guests.get(number, [])
        cpus = {each["uuid"]: 14 if number == 3 else 0.5 for each in running}
        load = {"cpu": 58.24 if number == 3 else number, "instances": cpus}
        yield report(
            f"cn-{number}",
            vcpus=64,
            memory_mb=131072,
            local_gb=2000,
            vcpus_used=2 * len(running),
            memory_mb_used=sum(each["request"]["memory_mb"] for each in running),
            instances=running,
            load=load if with_load else None,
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
    for words, _ in examples(page):
        if words[0] == "scheduler-manage":
            app = Manage()
            _, rest = app.parser.parse_known_args(arguments(words))
            command, name, rest = app.command_manager.find_command(rest)
            command(app, None).get_parser(name).parse_args(rest)


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_prints_what_it_shows(page, shared_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in blocks(page, "(?:json|yaml)"):
        if name:
            Path(name).write_text(text)
    config = "\n".join(text for _, text in blocks(page, "ini"))
    Path("page.conf").write_text(config.replace("/etc/scheduler-worker", str(tmp_path)))
    with (
        shared_server(RabbitMQ).virtual_host() as url,
        Daemon("scheduler-worker", tmp_path, url, args=["--config-file", "page.conf"]) as worker,
        Publisher(url) as publisher,
        Client(url) as client,
    ):
        publisher.publish(fleet(with_load=page == "hot-hosts"))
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
    for words, shown in examples(page):
        if words[0] == "cat":
            Path(words[1]).write_text(shown)
        elif words[0] == "scheduler-manage" and not any(x in " ".join(words) for x in ONLY_PARSED):
            status, out, err = manage(*options, *arguments(words))
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            if shown:
                assert doctest.OutputChecker().check_output(shown, out, flags), f"{out}{err}"
            elif "json" in words:  # a plan that leaves something stuck exits 1
                assert json.loads(out)["moves"]
            else:
                assert status == 0, f"{words}: {out}{err}"
