"""The project works where only its package has arrived, with only the dependencies it declares."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TOP = Path(__file__).parents[2]


def run(*command, cwd):
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=clean, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    directory = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", directory, cwd=directory)
    return directory / "bin"


@pytest.fixture
def source(tmp_path):
    litter = shutil.ignore_patterns(
        ".git", ".tox", ".venv", ".rabbitmq4", ".*_cache", "*.egg-info", "build"
    )
    return shutil.copytree(TOP, tmp_path / "source", ignore=litter)


def wheel(source):
    """Built from the sdist, as a release would be."""
    run(sys.executable, "-m", "build", "--outdir", "wheels", cwd=source)
    (built,) = source.glob("wheels/*.whl")
    return built


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    author = "-c", "user.name=test", "-c", "user.email=test@example.org"
    for words in ["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]:
        run("git", *words, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_demo_runs(venv, source, package, tmp_path):
    run(venv / "pip", "uninstall", "--yes", "scheduler-worker", cwd=tmp_path)
    run(venv / "pip", "install", package(source), cwd=tmp_path)
    shutil.rmtree(source)

    shown = run(venv / "scheduler-manage", "demo", cwd=tmp_path)
    assert "Placed by select_destinations" in shown
    assert "No valid host was found" in shown
    for command in "scheduler-worker", "scheduler-agent", "scheduler-nova", "scheduler-nova-bridge":
        assert "--config-file" in run(venv / command, "--help", cwd=tmp_path)
