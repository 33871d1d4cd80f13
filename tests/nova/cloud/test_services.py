"""The way in which the tests start Nova's own services."""

import subprocess
import sys
from pathlib import Path

_LIST_NEW_OPTIONS = """
import sys
from tests.nova.cloud import services
services.prepare("compute", sys.argv[1])

from nova.db.main import api
before = set(api.CONF.database)
api.create_context_manager("sqlite://").writer.get_engine()
print(sorted(set(api.CONF.database) - before))
"""


def test_the_first_engine_adds_no_option_that_another_thread_could_trip_over(tmp_path):
    command = [sys.executable, "-c", _LIST_NEW_OPTIONS, tmp_path]

    added = subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True)

    assert added == "[]\n"
