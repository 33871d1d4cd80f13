"""The table of what Nova checks of a server before each kind of move, from Yoga on.

The checks that compare two hosts are in `migration.py`. tests/releases/test_move_checks.py compares
both with the code of each release.
"""

import shlex
from collections.abc import Iterable
from typing import Literal, NamedTuple

from scheduler_worker.model.report import MoveKind
from scheduler_worker.planning.moves.features import Machine, Server, machines
from scheduler_worker.state.fleet.fleet import Fleet


class Since(NamedTuple):
    """A move that works from some release on. The version is that of nova-compute's service."""

    release: str
    service_version: int
    # These hosts must be that recent: the source and target, or all in the cell or the cloud.
    on: Literal["ends", "cell", "cloud"] = "ends"
    qemu: tuple[int, int] = (0, 0)
    # This is set if earlier releases break the server instead of refusing the move. A host that
    # does not report its versions is then taken for an old one.
    must_be_known: bool = False

    def is_met_by(self, host: Machine) -> bool:
        major, minor = self.qemu
        versions = (
            (host.service_version, self.service_version),
            (host.hypervisor_version, major * 1_000_000 + minor * 1_000),
        )
        return all(has >= needs or not (has or self.must_be_known) for has, needs in versions)

    def __str__(self) -> str:
        qemu = " and QEMU {}.{}".format(*self.qemu) if any(self.qemu) else ""
        return f"Nova {self.release}{qemu}"


# Besides "yes" and "no", there are two kinds of move that Nova starts but should not be asked for.
# "key": it fetches the owner's secret as the user who asked for the move, which Barbican refuses.
# "loses data": it works, but the server arrives without the device's contents.
Verdict = Literal["yes", "no", "key", "loses data"] | Since


class Obstacle(NamedTuple):
    """A feature of a server, and whether each kind of move works with it."""

    # These words follow "a server with".
    what: str
    live: Verdict = "yes"
    cold: Verdict = "yes"
    evacuate: Verdict = "yes"
    # The operator is told this if no kind of migration works.
    advice: str = "Its owner must build it again elsewhere."


_BY_OWNER = "Have its owner resize it, or cold migrate it with the owner's credentials."

TABLE = {
    "vtpm": Obstacle("a vTPM", live="no", cold="key", evacuate="no", advice=_BY_OWNER),
    "vtpm_host": Obstacle(
        "a vTPM of `host` secret security",
        live=Since("2026.1", 72, on="cell"),
        cold="key",
        evacuate="no",
        advice=_BY_OWNER,
    ),
    "vtpm_deployment": Obstacle(
        "a vTPM of `deployment` secret security",
        live="no",
        cold=Since("2026.1", 72),
        evacuate="no",
        advice=_BY_OWNER,
    ),
    "encrypted_volume": Obstacle(
        "an encrypted volume", live="key", cold="key", evacuate="key", advice=_BY_OWNER
    ),
    "encrypted_memory": Obstacle("encrypted memory", live="no"),
    "persistent_memory": Obstacle(
        "persistent memory", cold="loses data", advice="Have its owner save what is there."
    ),
    "pci_device": Obstacle("a PCI device that is not live_migratable", live="no"),
    "migratable_pci_device": Obstacle("a live_migratable PCI device", live=Since("2025.1", 68)),
    "mdev": Obstacle(
        "a vGPU or another mediated device",
        live=Since("2024.1", 67, qemu=(8, 1), must_be_known=True),
    ),
    "accelerator": Obstacle(
        "an accelerator", live="no", cold="no", advice="Shelve it, and unshelve it elsewhere."
    ),
    "accelerator_port": Obstacle("an accelerator port", live="no", cold="no", evacuate="no"),
    "vdpa_port": Obstacle("a vDPA port", live=Since("Zed", 63, on="cloud")),
    "share": Obstacle(
        "a Manila share",
        live="no",
        cold=Since("34", 74, on="cloud"),
        evacuate="no",
        advice="Stop it, and detach the share for the move.",
    ),
    "dead_guest": Obstacle("a guest that is not running, whatever its status says", live="no"),
    "other_driver": Obstacle("a hypervisor other than libvirt's", evacuate="no"),
}

# Nova makes each kind of move in these states. It would also cold migrate an active server,
# but that restarts it, so no plan does.
STATES: dict[MoveKind, tuple[str, ...]] = {
    "live": ("active", "paused"),
    "cold": ("stopped",),
    "evacuate": ("active", "stopped", "error"),
}
# For a server in any other state, this tells the operator how to make it ready to migrate.
_ADVICE_BY_STATE = {
    "building": "it is being built: wait for that to end",
    "resized": "its resize is waiting to be confirmed: `openstack server resize confirm {}`",
    "suspended": "it is suspended: `openstack server resume {}`",
    "rescued": "it is in rescue mode: `openstack server unrescue {}`",
    "shelved": "it is shelved, but still on its host: `openstack server shelve --offload {}`",
    "soft-delete": "it is deleted, but kept for a while: `openstack server delete --force {}`",
    "error": "it is in ERROR: repair it, as with `openstack server reboot --hard {}`",
}
_VERBS = {"live": "live migrate", "cold": "cold migrate", "evacuate": "evacuate"}


def how_to_evacuate(host: str) -> str:
    command = f"scheduler-manage plan evacuate {shlex.quote(host)}"
    return f"evacuate it, once you are sure that the host is off, with `{command}`"


def why_not_in_state(uuid: str, state: str) -> str:
    """Says what to do about a server whose state keeps Nova from evacuating it."""
    return (
        f"Nova does not evacuate a server whose state is {state}. After a failure, "
        f"reset that first: `openstack server set --state error {shlex.quote(uuid)}`"
    )


def how_to_leave_affinity(kind: MoveKind, group_id: str, members: Iterable[str]) -> str:
    """Says how the members of a hard affinity group can get to another host all the same."""
    if kind == "evacuate":
        return (
            "Only without the group can it be evacuated: "
            f"`openstack server group delete {shlex.quote(group_id)}`"
        )
    # Nova lets the first member go anywhere once no member has a host.
    return (
        "The group can leave only with downtime: "
        f"`openstack server shelve --offload {shlex.join(sorted(members))}`. Once the host is "
        "disabled or its maintenance is over, `openstack server unshelve` them one at a time"
    )


def verdict(feature: str, kind: MoveKind) -> Verdict:
    """Looks a feature up in the table. An unknown one could be anything, so it stops every move."""
    if (row := TABLE.get(feature)) is None:
        return "no"
    return {"live": row.live, "cold": row.cold, "evacuate": row.evacuate}[kind]


def keeps_from_evacuation(feature: str, may_read_keys: bool) -> bool:
    return not _works(verdict(feature, "evacuate"), may_read_keys)


def _works(answer: Verdict, may_read_keys: bool) -> bool:
    return answer == "yes" or (answer == "key" and may_read_keys)


class Obstacles:
    """Applies the table to one cloud, given the versions of Nova that its hosts run."""

    def __init__(self, fleet: Fleet, may_read_keys: bool) -> None:
        self._may_read_keys = may_read_keys
        # Nova goes by the oldest service, even one that is down or disabled.
        known = [each for each in machines(fleet).values if each.service_version]
        known.sort(key=lambda each: each.service_version, reverse=True)
        self._oldest_in_cell = {each.cell: each for each in known}

    def why_not(self, kind: MoveKind, uuid: str, server: Server) -> str:
        """Returns why the server cannot make this move to any host and what to do, or ""."""
        if unknown := [name for name in server.features if name not in TABLE]:
            return f"it has the feature {unknown[0]!r}, which is not one of {', '.join(TABLE)}"
        if kind == "evacuate":
            return self._why_not_evacuated(uuid, server)
        if server.state not in STATES[kind]:
            advice = _ADVICE_BY_STATE.get(server.state)
            if advice is None:
                return f"Nova does not migrate a server whose state is {server.state}"
            return advice.format(uuid)
        if server.task:
            return f"Nova is busy with it ({server.task}): wait for that to end"
        if not (feature := self._first_obstacle(kind, server)):
            return ""
        problem = self._problem(feature, kind)
        if kind == "cold":
            if not self._first_obstacle("live", server):
                return f"{problem}. It can move while it runs: `openstack server start {uuid}`"
            return f"{problem}. {TABLE[feature].advice}"
        if not (when_stopped := self._first_obstacle("cold", server)):
            return f"{problem}. It can move only once it is stopped: `openstack server stop {uuid}`"
        return f"{problem}, and stopping it would not help. {TABLE[when_stopped].advice}"

    def _why_not_evacuated(self, uuid: str, server: Server) -> str:
        if feature := self._first_obstacle("evacuate", server):
            return self._problem(feature, "evacuate")
        # A server that is being built will soon be active, and then needs room like any other.
        if server.state not in (*STATES["evacuate"], "building"):
            return why_not_in_state(uuid, server.state)
        return ""

    def _first_obstacle(self, kind: MoveKind, server: Server) -> str | None:
        refused = (name for name in server.features if not self._allows(name, kind, server.home))
        return next(refused, None)

    def _allows(self, feature: str, kind: MoveKind, home: Machine) -> bool:
        answer = verdict(feature, kind)
        if not isinstance(answer, Since):
            return _works(answer, self._may_read_keys)
        others = (
            oldest
            for cell, oldest in self._oldest_in_cell.items()
            if answer.on == "cloud" or (answer.on == "cell" and cell == home.cell)
        )
        return all(map(answer.is_met_by, (home, *others)))

    def _problem(self, feature: str, kind: MoveKind) -> str:
        answer, verb, what = verdict(feature, kind), _VERBS[kind], TABLE[feature].what
        if isinstance(answer, Since):
            hosts = "its host" if answer.on == "ends" else f"every host of the {answer.on}"
            return (
                f"to {verb} a server with {what}, {hosts} must be known to have {answer} or later"
            )
        if answer == "key":
            return f"to {verb} a server with {what}, Nova needs a key that only its owner may read"
        if answer == "loses data":
            return f"to {verb} a server with {what} loses the data in it"
        return f"Nova does not {verb} a server with {what}"
