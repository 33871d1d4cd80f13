"""The sizes of the guests' disk files, measured so that no guest can hold up a report.

Only QEMU knows how large a running guest's disks are. libvirt makes the question wait for
30 seconds while the guest migrates in, and for ever if QEMU or its storage hangs.
"""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from typing import Any
from xml.etree.ElementTree import Element, fromstring

from scheduler_worker.cmd.agent.background import in_background
from scheduler_worker.cmd.agent.bindings import libvirt
from scheduler_worker.model.value import Value

_LOCAL_FILE_POOLS = ("dir", "fs")
# How long a report waits for the answers.
PATIENCE_SECONDS = 5
# Each question that hangs keeps one of libvirt's threads, of which it has twenty by default.
_READERS = 4
_STAT_BLOCK_BYTES = 512


class DiskUse(Value, frozen=True):
    """Of all the disk files of one guest, in bytes."""

    # What the guest sees, and the part of that which is not yet taken from the host.
    size: int = 0
    unwritten: int = 0
    # The guest could not be asked, so the size may be too low.
    is_estimate: bool = False


_UNKNOWN = DiskUse(is_estimate=True)


class _File(Value, frozen=True):
    # Its name in the guest, as `vda`.
    target: str
    path: str


class DiskGauge:
    """Measures guests on a few threads. A guest that is slow to answer keeps its last figures."""

    def __init__(self) -> None:
        self._readers: list[Future[None]] = []
        self._lock = threading.Lock()
        # All three are by UUID. Those that have waited longest come first.
        self._waiting: dict[str, Element] = {}
        self._being_asked: set[str] = set()
        self._known: dict[str, DiskUse] = {}

    def measure(self, uri: str, domains: Mapping[str, Element]) -> dict[str, DiskUse]:
        """`domains` has the XML of every guest, by UUID."""
        with self._lock:
            self._known = {uuid: use for uuid, use in self._known.items() if uuid in domains}
            self._waiting |= {
                uuid: xml for uuid, xml in domains.items() if uuid not in self._being_asked
            }
            waiting = len(self._waiting)
        self._readers = [reader for reader in self._readers if not reader.done()]
        count = min(waiting, _READERS - len(self._readers))
        started = [in_background(lambda: self._read(uri)) for _ in range(count)]
        self._readers += started
        for reader in wait(started, PATIENCE_SECONDS).done:
            reader.result()
        return {uuid: self._known.get(uuid, _UNKNOWN) for uuid in domains}

    def _read(self, uri: str) -> None:
        # On a connection that threads share, a call that hangs can hold up the others.
        with contextlib.closing(libvirt.openReadOnly(uri)) as connection:
            while True:
                with self._lock:
                    if (uuid := next(iter(self._waiting), None)) is None:
                        return
                    xml = self._waiting.pop(uuid)
                    self._being_asked.add(uuid)
                try:
                    # The guest may be gone by now, or too busy to answer.
                    with contextlib.suppress(libvirt.libvirtError):
                        self._measure_guest(connection, uuid, xml)
                finally:
                    self._being_asked.remove(uuid)

    def _measure_guest(self, connection: Any, uuid: str, xml: Element) -> None:
        files = list(_files(connection, xml))
        if self._known.get(uuid, _UNKNOWN).is_estimate:
            sizes = [_size_from_outside(connection, file) for file in files]
            self._store(uuid, sizes, is_estimate=bool(files))
        domain = connection.lookupByUUIDString(uuid)
        if not _is_arriving(domain):
            self._store(uuid, [_size(domain, file) for file in files], is_estimate=False)

    def _store(self, uuid: str, sizes: list[tuple[int, int]], *, is_estimate: bool) -> None:
        size = sum(size for size, _ in sizes)
        unwritten = sum(max(size - taken, 0) for size, taken in sizes)
        with self._lock:
            self._known[uuid] = DiskUse(size, unwritten, is_estimate)


def _files(connection: Any, xml: Element) -> Iterator[_File]:
    """The disks that are files, be they named by path or as the volume of a pool."""
    for disk in xml.iterfind("devices/disk[@device='disk']"):
        target, source = disk.find("target"), disk.find("source")
        if target is None or source is None:
            continue
        if disk.get("type") == "file" and "file" in source.attrib:
            yield _File(target.attrib["dev"], source.attrib["file"])
        elif "pool" in source.attrib:
            # A missing pool takes no space, and must not hide the guest's other disks.
            with contextlib.suppress(libvirt.libvirtError):
                pool = fromstring(connection.storagePoolLookupByName(source.get("pool")).XMLDesc())
                if pool.get("type") in _LOCAL_FILE_POOLS:
                    path = os.path.join(pool.findtext("target/path", ""), source.attrib["volume"])
                    yield _File(target.attrib["dev"], path)


def _is_arriving(domain: Any) -> bool:
    """Whether it is starting or migrating in, in which case libvirt lets nobody question it."""
    return tuple(domain.state()) in (
        (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_STARTING_UP),
        (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_MIGRATION),
        (libvirt.VIR_DOMAIN_RUNNING, libvirt.VIR_DOMAIN_RUNNING_POSTCOPY),
    )


def _size(domain: Any, file: _File) -> tuple[int, int]:
    """The size that the guest sees, and the space that the file takes."""
    try:
        capacity, allocation, physical = domain.blockInfo(file.target)
    except libvirt.libvirtError as error:
        if error.get_error_code() == libvirt.VIR_ERR_OPERATION_TIMEOUT:
            raise
        # The file may be missing, or a stopped guest may not have resolved its volumes.
        return _size_from_outside(domain.connect(), file)
    try:
        return capacity, os.stat(file.path).st_blocks * _STAT_BLOCK_BYTES
    except OSError:
        # One of libvirt's two figures is what the file takes. The other is the file's length or,
        # for a running guest's raw disk, the highest offset written. The lesser is never too high.
        return capacity, min(allocation, physical)


def _size_from_outside(connection: Any, file: _File) -> tuple[int, int]:
    """A pool knows the size of any volume. The length of a file is its size only if it is raw."""
    with contextlib.suppress(libvirt.libvirtError):
        _, capacity, allocation = connection.storageVolLookupByPath(file.path).info()
        return capacity, allocation
    with contextlib.suppress(OSError):
        status = os.stat(file.path)
        return status.st_size, status.st_blocks * _STAT_BLOCK_BYTES
    return 0, 0
