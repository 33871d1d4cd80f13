"""A fork of an installed Nova, which leaves the installation as it is."""

import shlex
import shutil
import subprocess
from pathlib import Path

_ADDITIONS = Path(__file__).parents[1] / "data/fork"
_FIND_NOVA = "import importlib.util as u; print(u.find_spec('nova').submodule_search_locations[0])"


def fork_nova(python, folder):
    """Returns a program like `python`, which finds the fork. So does `folder` on PYTHONPATH."""
    original = Path(subprocess.check_output([python, "-c", _FIND_NOVA], text=True).strip())
    nova = folder / "nova"
    shutil.copytree(original / "scheduler", nova / "scheduler")
    shutil.copytree(_ADDITIONS, nova / "scheduler", dirs_exist_ok=True)
    for entry in original.iterdir():
        if entry.name != "scheduler":
            (nova / entry.name).symlink_to(entry)
    program = folder / "python"
    command = shlex.join(["env", f"PYTHONPATH={folder}", str(python)])
    program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    program.chmod(0o755)
    return program
