"""An earlier release, taken from git and run on the same libraries as this checkout."""

import configparser
import subprocess
import sys
from pathlib import Path

from tests.support.servers import NotInstalled, find_program
from tests.support.waiting import DEADLINE

FIRST_RELEASE, SECOND_RELEASE = "0b2a32f", "6ec6a92"


def output_of(*command, **options):
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, timeout=DEADLINE, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


class OldRelease:
    """Its scripts lie beside its package, so Python finds that ahead of the installed one."""

    def __init__(self, commit, directory):
        self.directory = directory
        git = find_program("git"), "-C", Path(__file__).parents[2]
        if subprocess.run([*git, "cat-file", "-e", commit], capture_output=True).returncode:
            raise NotInstalled(f"commit {commit} is not in this clone: fetch the whole history")
        archive = directory / "source.tar"
        output_of(*git, "archive", "--output", archive, commit, "setup.cfg", "scheduler_worker")
        output_of("tar", "-xf", archive, cwd=directory)
        self._install()

    def program(self, name):
        return [sys.executable, self.directory / name]

    def run_python(self, source, *arguments):
        return output_of(sys.executable, "-c", source, *arguments, cwd=self.directory)

    def _install(self):
        """Write what pip would: of two distributions of one name, only the first has plug-ins."""
        setup = configparser.ConfigParser()
        setup.read(self.directory / "setup.cfg")
        name, version = setup["metadata"]["name"], setup["metadata"]["version"]
        groups = setup["options.entry_points"]
        info = self.directory / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        sections = [f"[{group}]\n{lines.strip()}\n" for group, lines in groups.items()]
        (info / "entry_points.txt").write_text("".join(sections))
        for line in groups["console_scripts"].strip().splitlines():
            command, target = line.split(" = ")
            module, function = target.split(":")
            script = f"from {module} import {function}\nraise SystemExit({function}())\n"
            (self.directory / command).write_text(script)
