"""What a goal tells the planner. The functions of `pursuit.py` turn a goal into a plan."""

import abc

from scheduler_worker.planning.moves.moving import Mover, MoveRequest

# How far a goal is from being true. Distances are compared as tuples, and lower is nearer.
Distance = tuple[float, ...]


class Goal(abc.ABC):
    """A state of the fleet that a plan should bring about.

    The planner undoes moves and tries others, so each method must work from the mover's present
    state, and must not remember what an earlier call did. A goal that only has to move certain
    guests needs no subclass: see `goals.MoveAll`. This one leaves no node with over two guests::

        class AtMostTwo(Goal):
            def advance(self) -> None:
                # Each move is asked for afresh, since the last one may have filled its target.
                while any(not relocate(self.mover, [x], bystanders=0) for x in self.pending()):
                    pass

            def distance(self) -> Distance:
                return (len(self.pending()),)

            def pending(self) -> list[MoveRequest]:
                fleet, guests = self.mover.fleet, self.mover.guests
                has_room = fleet.figures.num_instances < 2
                surplus = [guest for node in fleet.nodes for guest in guests.on([node])[2:]]
                return [MoveRequest(guest, "is one too many", has_room) for guest in surplus]
    """

    def __init__(self, mover: Mover) -> None:
        self.mover = mover

    @abc.abstractmethod
    def advance(self) -> None:
        """Makes moves until it finds no more. Each step must lower the distance, so it ends."""

    @abc.abstractmethod
    def distance(self) -> Distance:
        """Returns how far the draft is from the goal."""

    def pending(self) -> list[MoveRequest]:
        """Returns the moves that the goal still needs. A finished plan lists them as stuck."""
        return []

    def why_stuck(self, move_request: MoveRequest) -> str:
        """Tells the operator why one of the pending moves was not made."""
        return self.mover.why_stuck(move_request)
