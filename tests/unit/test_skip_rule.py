"""A missing program is a visible skip on a workstation, and a failure in CI."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

NEEDS_A_MISSING_PROGRAM = """
from tests.support.servers import find_program

def test_it():
    find_program("no-such-server")
"""
NEEDS_RABBITMQ4 = "def test_it(rabbitmq4): pass"


def run_test(directory, source, **environment):
    (directory / "test_it.py").write_text(source)
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-ra", "-p", "tests.conftest"],
        cwd=directory,
        env=os.environ | environment | {"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
    ).stdout


@pytest.mark.parametrize(("ci", "verdict"), [("", "1 skipped"), ("true", "1 failed")])
def test_missing_program(tmp_path, ci, verdict):
    output = run_test(tmp_path, NEEDS_A_MISSING_PROGRAM, CI=ci)

    assert verdict in output
    assert "no-such-server is not installed" in output


@pytest.mark.parametrize(("home", "verdict"), [("", "1 skipped"), ("empty", "1 error")])
def test_ci_may_do_without_rabbitmq_4_unless_it_was_promised(tmp_path, home, verdict):
    assert verdict in run_test(tmp_path, NEEDS_RABBITMQ4, CI="true", RABBITMQ4_HOME=home)
