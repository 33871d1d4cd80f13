"""The worked example of a goal for `plan`, added to a copy of the package as a reader would."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import scheduler_worker
from scheduler_worker.cmd.manage import plan_goals
from scheduler_worker.cmd.manage.snapshots import mover_for
from scheduler_worker.planning.moves import base
from scheduler_worker.planning.moves.pursuit import make_plan
from scheduler_worker.planning.moves.relocation import relocate
from scheduler_worker.state.snapshot import Snapshot
from tests.support.builders import Cloud, instance
from tests.support.plans import host, moves

MAIN = "import sys; from scheduler_worker.cmd.manage import main; sys.exit(main())"


def test_one_new_file_is_a_new_goal(tmp_path):
    package = shutil.copytree(Path(scheduler_worker.__file__).parent, tmp_path / "scheduler_worker")
    lines = plan_goals.__doc__.splitlines()
    example = textwrap.dedent("\n".join(line for line in lines if line.startswith("    ")))
    (package / "cmd/manage/plan_goals/move_stopped.py").write_text(example)
    stopped = instance("off", entry={"state": "stopped"})
    (tmp_path / "fleet.json").write_text(
        json.dumps([host("a", stopped, instance("on")), host("b")])
    )

    def manage(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        command = [sys.executable, "-c", MAIN, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    plan = json.loads(manage("plan", "move-stopped", "--fleet", "fleet.json", "-f", "json"))
    assert (moves(plan), plan["stuck"]) == ([("off", "b", 1)], [])
    assert "plan move-stopped Plan to move every stopped" in " ".join(manage("--help").split())
    assert "move-stopped" in manage("complete")


def test_the_example_of_a_goal_that_cannot_list_its_moves_reaches_it():
    names = vars(base) | {"relocate": relocate}
    exec(textwrap.dedent(base.Goal.__doc__.partition("::")[2]), names)
    cloud = Cloud(host("a", *map(instance, "12345")), host("b"), host("c"))
    mover = mover_for(cloud.conf, Snapshot.of(cloud.cache, cloud.clock()))

    plan = make_plan(names["AtMostTwo"](mover))

    assert (len(plan.moves), plan.stuck) == (3, [])
    assert mover.fleet.figures.num_instances.max() == 2
