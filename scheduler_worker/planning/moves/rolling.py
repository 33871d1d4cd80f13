"""Takes hosts out of service round after round, until each has been empty once.

Every instance has to move once. It has to move again only if it goes to a host whose round is yet
to come, so moves go to finished hosts wherever they can. The emptiest hosts go first, because at
the start there is no finished host.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from scheduler_worker.model import progress
from scheduler_worker.model.errors import InvalidRequest
from scheduler_worker.model.text import counted
from scheduler_worker.model.value import Name, Value
from scheduler_worker.planning.moves import facts, goals
from scheduler_worker.planning.moves.clearing import exceeds_free_room
from scheduler_worker.planning.moves.guests import Guest
from scheduler_worker.planning.moves.host_order import HostOrder
from scheduler_worker.planning.moves.moving import Mover, MoveRequest
from scheduler_worker.planning.moves.obstacles import how_to_evacuate
from scheduler_worker.planning.moves.plan import Plan, PlannedMove, Stuck, in_waves
from scheduler_worker.planning.moves.pursuit import pursue, stuck_entry
from scheduler_worker.planning.moves.relocation import (
    EFFORT,
    could_move,
    has_affinity,
    move_all_directly,
    relocate,
)
from scheduler_worker.plugin import Column, HostState, Mask
from scheduler_worker.state.columns.table import Rows
from scheduler_worker.state.topology.domains import Domains

# Many hosts may be tried for each round, so the search for one gets less effort than a drain's.
_ROUND_EFFORT = EFFORT // 20
# A round that has some hosts is taken to be full once this many more have failed to join it.
_MOST_MISFITS = 10
# If more hosts than this are stuck for lack of targets, no search is made to say why.
_FEW_STUCK_HOSTS = 10


class Round(Value, frozen=True):
    """Once the moves are done, the hosts are empty."""

    hosts: list[Name]
    moves: list[PlannedMove]


class RollPlan(Value, frozen=True):
    rounds: list[Round]
    # These say why a host is in no round. Each has its `host`.
    stuck: list[Stuck]


def drain_in_roll(mover: Mover, hosts: Sequence[str], unfinished: Iterable[str]) -> Plan:
    """Plans to drain the hosts of one round, onto hosts that are not `unfinished` if it can."""
    with mover.with_limits(ranks=_target_ranks(mover, _mask_of(mover, unfinished))):
        return goals.drain(mover, _nodes_of(mover, hosts))


def one_round_of(mover: Mover, hosts: list[str], by: str | None, at_once: int | None) -> list[str]:
    """Returns the first of the hosts, with as many of the others as may share its round."""
    return _by_domain(mover, hosts, by)[0][: _most_in_a_round(by, at_once)]


def _most_in_a_round(by: str | None, at_once: int | None) -> int | None:
    return at_once or (None if by else 1)


class Roll:
    """Chooses each round from the draft as the rounds before it have left it."""

    def __init__(
        self,
        mover: Mover,
        hosts: Iterable[str],
        by: str | None = None,
        at_once: int | None = None,
        *,
        left_out: Iterable[str] = (),
        waits_for_busy: bool = False,
    ) -> None:
        """A round has up to `at_once` hosts, which all have the same value of the key `by`.

        The hosts that are `left_out` get no round, but are not finished either. With
        `waits_for_busy`, an instance that Nova is busy with does not keep its host out of a round.
        """
        self._mover = mover
        self._waits_for_busy = waits_for_busy
        self._at_once = _most_in_a_round(by, at_once)
        self._waiting = set(hosts)
        self._unfinished = _mask_of(mover, {*self._waiting, *left_out})
        # This says what keeps each host from being emptied, however much room there is.
        self._obstacles = {x: found for x in self._waiting if (found := self._obstacles_on(x))}
        able = sorted(self._waiting - self._obstacles.keys())
        self._order = HostOrder(mover.fleet, _by_domain(mover, able, by))
        # These of the waiting hosts have no such obstacle.
        self._able = self._order.mask_of(able)
        # These hosts could not be emptied even alone, so they are tried again only after the rest.
        self._put_off = self._order.mask_of(())
        # These hosts would spoil any round that they were tried in, so they are only tried alone.
        self._bound = self._order.mask_of(filter(self._has_bound_guest, able))
        # This counts the searches that have failed to empty each host.
        self._failures = self._bound.astype(int)
        # Each of these guests has once found no target.
        self._stumbled: set[Guest] = set()

    def plan(self) -> RollPlan:
        rounds = []
        with progress.task("Giving each host a round", len(self._waiting)) as task:
            for each in iter(self.next_round, None):
                rounds.append(each)
                task.done += len(each.hosts)
        return RollPlan(rounds, self.stuck())

    def next_round(self) -> Round | None:
        """Makes the moves of one more round in the draft. Returns None if it can empty no host."""
        return next(filter(None, self._tries()), None)

    def _tries(self) -> Iterator[Round | None]:
        """Tries each way to make a round, the best first, and yields what comes of it."""
        order, free, put_off = self._order, self._able & ~self._bound, self._put_off.copy()
        yield from map(self._round_among, order.emptiest_first(free & ~put_off))
        self._put_off &= ~put_off
        yield from map(self._round_among, order.emptiest_first(free & put_off))
        # A search is slow, and may move bystanders, so it is the last resort.
        hosts = itertools.chain(*order.emptiest_first(self._able))
        for host in sorted(hosts, key=self._failures.__getitem__):
            yield self._empty(order.names(np.array([host])), may_search=True)
            self._failures[host] += 1

    def stuck(self) -> list[Stuck]:
        """Says why each host that has had no round cannot be emptied."""
        found = list[Stuck]()
        # A search has failed for each host already. Another would only shorten its list of reasons.
        effort = _ROUND_EFFORT if self._able.sum() <= _FEW_STUCK_HOSTS else 0
        for host in progress.over(sorted(self._waiting), "Finding why hosts are stuck"):
            if not (reasons := self._obstacles.get(host)):
                reasons = self._stuck_in_a_drain(host, effort)
            unexplained = [Stuck("", f"No way was found to empty {host}. Try `plan drain`.")]
            found += (replace(each, host=host) for each in reasons or unexplained)
        return found

    def _stuck_in_a_drain(self, host: str, effort: int) -> list[Stuck]:
        with self._mover.trial():
            drain = goals.drain(self._mover, _nodes_of(self._mover, [host]), effort)
        if not drain.moves:
            return list(drain.stuck)
        # These moves are not printed, but the reasons count the room that they took.
        moves = counted(len(drain.moves), "move")
        caveat = f"The room was counted after {moves} for {host} that the plan does not make."
        return [replace(x, reason=f"{x.reason.removesuffix('.')}. {caveat}") for x in drain.stuck]

    def _obstacles_on(self, host: str) -> list[Stuck]:
        mover = self._mover
        if not (nodes := mover.fleet.nodes_of(host)):
            return [Stuck("", f"The scheduler no longer knows {host}.")]
        if any(mover.outages.get(node) == "down" for node in nodes):
            advice = f": {how_to_evacuate(host)}" if any(node.listed for node in nodes) else "."
            return [Stuck("", f"{host} is down{advice}")]
        problems = facts.unknown_instances(mover, nodes)
        reasons = {x.guest: mover.why_immovable(x.guest) for x in self._move_requests([host])}
        return [
            *(Stuck("", sentence) for sentence in problems),
            *(stuck_entry(mover, guest, reason) for guest, reason in reasons.items() if reason),
        ]

    def _has_bound_guest(self, host: str) -> bool:
        """Tells whether an affinity group keeps some guest on the host, whatever room there is."""
        members = (x for x in self._move_requests([host]) if has_affinity(x.guest))
        return not all(could_move(self._mover, each) for each in members)

    def _round_among(self, hosts: Rows) -> Round | None:
        """Empties as many of a domain's hosts as a round may have or, failing that, fewer."""
        if whole := self._empty(self._order.names(hosts[: self._at_once])):
            return whole
        fewer = self._as_many_as_fit(hosts)
        # They fitted one after the other. All at once, the hosts may have to be fewer still.
        while fewer and not (whole := self._empty(fewer)):
            fewer = fewer[: len(fewer) * 3 // 4]
        return whole

    def _as_many_as_fit(self, hosts: Rows) -> list[str]:
        """Returns those of the hosts that can be emptied in turn. The draft is left as it was.

        A host that is given an instance must stay out of the round. So the hosts that might join it
        are the last choice of target, and of those the ones that would be tried last are taken.
        """
        mover, chosen, misfits = self._mover, list[str](), 0
        places = self._order.by_node(hosts, np.arange(-len(hosts), 0, dtype=np.float64))
        usual = _target_ranks(mover, self._unfinished)
        ranks = np.where(np.isnan(places), usual, places)
        with mover.trial() as all_hosts:
            for number, host in zip(hosts, self._order.names(hosts), strict=True):
                if len(chosen) == self._at_once or misfits == _MOST_MISFITS:
                    break
                if all(move.target.host != host for move in all_hosts.moves):
                    with mover.trial() as trial, self._emptying([*chosen, host], ranks) as goal:
                        if goal:
                            trial.keep()
                            chosen.append(host)
                        elif chosen:
                            misfits += 1
                        else:
                            self._put_off[number] = True
                rows = _rows_of(mover, [host])
                ranks[rows] = usual[rows]
        return chosen

    def _empty(self, hosts: list[str], may_search: bool = False) -> Round | None:
        """Makes a round of all of these hosts, or leaves the draft as it was and returns None."""
        mover, ranks = self._mover, _target_ranks(self._mover, self._unfinished)
        with mover.trial() as trial, self._emptying(hosts, ranks, may_search) as goal:
            if goal is None:
                return None
            pursue(goal)
            trial.keep()
        finished = Round(sorted(hosts), in_waves(mover))
        mover.settle()
        self._waiting.difference_update(hosts)
        self._able[self._order.numbers(hosts)] = False
        self._unfinished[_rows_of(mover, hosts)] = False
        return finished

    @contextlib.contextmanager
    def _emptying(
        self, hosts: list[str], ranks: Column, may_search: bool = False
    ) -> Iterator[goals.MoveAll | None]:
        """Moves all that is on the hosts. The block is given the goal if that is reached."""
        mover, nodes = self._mover, _nodes_of(self._mover, hosts)
        with mover.with_limits(ranks=ranks), goals.out_of_service(mover, nodes) as short_holds:
            wanted = self._move_requests(hosts)
            goal = goals.MoveAll(mover, wanted, effort=_ROUND_EFFORT if may_search else 0)
            is_reached = not (short_holds or self._is_hopeless(wanted, may_search))
            if is_reached and may_search:
                is_reached = not relocate(mover, wanted, effort=_ROUND_EFFORT, needs_all=True)
            elif is_reached and (stumbled := move_all_directly(mover, wanted)):
                self._stumbled.update(stumbled)
                is_reached = False
            yield goal if is_reached else None

    def _is_hopeless(self, wanted: list[MoveRequest], may_search: bool) -> bool:
        """Looks for a quick proof that the moves cannot all be made."""
        mover = self._mover
        if may_search:
            return exceeds_free_room(mover, wanted) or not all(could_move(mover, x) for x in wanted)
        # The moves of the others only take room, unless a group or a hint ties them to the guest.
        doubtful = (x for x in wanted if x.guest in self._stumbled and not x.guest.has_ties)
        has_no_target = (not mover.search(each).candidates.any() for each in doubtful)
        return any(has_no_target) or exceeds_free_room(mover, wanted)

    def _move_requests(self, hosts: list[str]) -> list[MoveRequest]:
        wanted = goals.requests_to_empty(self._mover, _nodes_of(self._mover, hosts))
        if self._waits_for_busy:
            return [each for each in wanted if not self._mover.is_worth_waiting_for(each.guest)]
        return wanted


def _by_domain(mover: Mover, hosts: list[str], key: str | None) -> list[list[str]]:
    """Groups the hosts by their values of the key. A host that has none is a group by itself."""
    if key is None:
        return [hosts]
    if not mover.fleet.has_scope(key):
        raise InvalidRequest(f"--by: no host has the metadata key {key!r}")
    names_of = Domains.by_metadata(mover.fleet, key, or_host=True).of
    groups = defaultdict(list)
    for host in hosts:
        groups[frozenset(map(names_of, mover.fleet.nodes_of(host)))].append(host)
    return list(groups.values())


def _target_ranks(mover: Mover, unfinished: Mask) -> Column:
    """Ranks the finished nodes first, and of equals those with an older hypervisor.

    A running guest cannot go back to an older hypervisor. If guests drifted to the newer ones,
    those would fill up, and could not be emptied when their turn came.
    """
    versions = mover.fleet.figures.hypervisor_version
    age: Column = 1 - versions / (versions.max(initial=0) + 1)
    return age / 2 + ~unfinished


def _nodes_of(mover: Mover, hosts: Iterable[str]) -> list[HostState]:
    return [node for host in hosts for node in mover.fleet.nodes_of(host)]


def _rows_of(mover: Mover, hosts: Iterable[str]) -> list[int]:
    return [node.row for node in _nodes_of(mover, hosts)]


def _mask_of(mover: Mover, hosts: Iterable[str]) -> Mask:
    return mover.fleet.mask_of(_nodes_of(mover, hosts))
