"""The kinds of guest that a host lists in `supported_instances`."""

from typing import NamedTuple, Self

from scheduler_worker.plugin import HostState, Mask
from scheduler_worker.state.fleet.fleet import Fleet

# For each field of GuestKind, this maps old spellings to the current one.
_ALIASES = (
    dict.fromkeys(("i386", "i486", "i586", "x86_32", "x86_32p"), "i686") | {"amd64": "x86_64"},
    {"xapi": "xen"},
    {"pv": "xen", "hv": "hvm", "baremetal": "hvm"},
)


class GuestKind(NamedTuple):
    """The architecture, hypervisor type and VM mode of a guest. An empty field matches any."""

    architecture: str
    hypervisor_type: str
    vm_mode: str

    @classmethod
    def named(cls, *names: object) -> Self:
        """Build one from its three names, which may be missing or have an old spelling."""
        lowered = (str(name or "").strip().lower() for name in names)
        return cls._make(
            known.get(name, name) for known, name in zip(_ALIASES, lowered, strict=True)
        )

    def mask(self, fleet: Fleet) -> Mask:
        """Return the nodes that can run this kind of guest."""
        supported = fleet.categories(GuestKind, lambda node: node.supported_instances)
        return supported.judge(self, lambda triples: any(map(self._is_met_by, triples)))

    def why_not(self, host: HostState) -> str:
        supported = ", ".join("/".join(triple) for triple in host.supported_instances)
        if not supported:
            return f"does not report what it supports, and the instance needs {self}"
        return f"supports {supported}, but the instance needs {self}"

    def _is_met_by(self, triple: tuple[str, str, str]) -> bool:
        pairs = zip(self, self.named(*triple), strict=True)
        return all(wanted in ("", offered) for wanted, offered in pairs)

    def __str__(self) -> str:
        return ", ".join(f"{field} {name}" for field, name in self._asdict().items() if name)
