"""The goals of `scheduler-manage plan`, one in each file.

To add a goal, add a file here. There is nothing to register: `move_stopped.py` becomes the command
`plan move-stopped`, and must define the class `MoveStopped`. The class's docstring is its help, and
it can add flags in `add_arguments`. This is a whole goal::

    from scheduler_worker.cmd.manage.base import Arguments
    from scheduler_worker.cmd.manage.plans import PlanCommand
    from scheduler_worker.planning.moves.goals import MoveAll
    from scheduler_worker.planning.moves.moving import Mover, MoveRequest
    from scheduler_worker.planning.moves.plan import Plan
    from scheduler_worker.planning.moves.pursuit import make_plan


    class MoveStopped(PlanCommand):
        '''Plan to move every stopped instance to another host.'''

        def plan(self, mover: Mover, args: Arguments) -> Plan:
            guests = mover.guests.on(mover.nodes_in_scope)
            stopped = [each for each in guests if each.server and each.server.state == "stopped"]
            return make_plan(MoveAll(mover, [MoveRequest(each, "is stopped") for each in stopped]))

`make_plan` chooses the targets, moves other instances out of the way, groups the moves into waves,
and says what is stuck. The command takes --where, --apply and the other flags of every goal.
A goal that cannot list its moves beforehand, such as an even load,
subclasses `Goal` of `planning/moves/base.py` in place of using `MoveAll`, and there is an example
of that there.

Every command of `scheduler-manage` imports this file, so it must not import the goals.
"""

import pkgutil


def commands() -> dict[str, str]:
    """Returns a row of `COMMANDS` for each file here, without importing any of them."""
    names = (each.name for each in pkgutil.iter_modules(__path__) if not each.name.startswith("_"))
    return {
        f"plan {name.replace('_', '-')}": f"plan_goals.{name}:{name.title().replace('_', '')}"
        for name in names
    }
