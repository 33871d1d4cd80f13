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


@pytest.mark.parametrize(("ci", "verdict"), [("", "1 skipped"), ("true", "1 failed")])
def test_missing_program(tmp_path, ci, verdict):
    (tmp_path / "test_it.py").write_text(NEEDS_A_MISSING_PROGRAM)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-ra", "-p", "tests.conftest"],
        cwd=tmp_path,
        env=os.environ | {"CI": ci, "PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
    )
    assert verdict in done.stdout
    assert "no-such-server is not installed" in done.stdout
