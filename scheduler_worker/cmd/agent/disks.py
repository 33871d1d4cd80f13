"""Measures the guests' disk files in such a way that no guest can hold up a report.

Only QEMU knows how large a running guest's disks are. libvirt blocks that query for 30 seconds
while the guest migrates in, and for ever if QEMU or its storage hangs.
"""

import contextlib
import os
import struct
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from typing import Any
from xml.etree.ElementTree import Element, fromstring

from scheduler_worker.cmd.agent.background import in_background
from scheduler_worker.cmd.agent.bindings import libvirt
from scheduler_worker.model.value import Value

_LOCAL_FILE_POOLS = ("dir", "fs")
# A report waits this long for the measurements, and then uses the last known ones.
WAIT_SECONDS = 5
# Each query that hangs occupies one of libvirt's threads, of which it has twenty by default.
_MAX_THREADS = 4
_STAT_BLOCK_BYTES = 512
# A qcow2 file starts with these four bytes, and has its virtual size at offset 24.
_QCOW2_MAGIC, _QCOW2_HEADER = b"QFI\xfb", struct.Struct(">4s20xQ")


class DiskUsage(Value, frozen=True):
    """The totals of all the disk files of one guest, in bytes."""

    # `size` is the virtual size. `unwritten` is the part that is not yet allocated on the host.
    size: int = 0
    unwritten: int = 0
    # This is true if QEMU could not be asked, in which case the size may be too low.
    is_estimate: bool = False


_UNKNOWN = DiskUsage(is_estimate=True)


class _File(Value, frozen=True):
    # The target is the disk's device name in the guest, such as `vda`.
    target: str
    path: str
    # This is what the guest's XML says. The contents cannot tell, as a guest writes a raw disk's.
    is_qcow2: bool


class DiskUsageReader:
    """Measures guests on a few threads. A guest that is slow to answer keeps its last figures."""

    def __init__(self) -> None:
        self._threads: list[Future[None]] = []
        self._lock = threading.Lock()
        # These three are keyed by the guest's UUID. `_waiting` is a queue, oldest first.
        self._waiting: dict[str, Element] = {}
        self._in_progress: set[str] = set()
        self._known: dict[str, DiskUsage] = {}

    def measure(self, uri: str, domains: Mapping[str, Element]) -> dict[str, DiskUsage]:
        """Returns each guest's usage. `domains` has the XML of every guest, by UUID."""
        with self._lock:
            self._known = {uuid: use for uuid, use in self._known.items() if uuid in domains}
            self._waiting |= {
                uuid: xml for uuid, xml in domains.items() if uuid not in self._in_progress
            }
            waiting = len(self._waiting)
        self._threads = [thread for thread in self._threads if not thread.done()]
        count = min(waiting, _MAX_THREADS - len(self._threads))
        started = [in_background(lambda: self._read(uri)) for _ in range(count)]
        self._threads += started
        for thread in wait(started, WAIT_SECONDS).done:
            thread.result()
        return {uuid: self._known.get(uuid, _UNKNOWN) for uuid in domains}

    def _read(self, uri: str) -> None:
        """Measures waiting guests, one after another, until none is left."""
        # Each thread has its own connection, as a call that hangs can block a shared one.
        with contextlib.closing(libvirt.openReadOnly(uri)) as connection:
            while True:
                with self._lock:
                    if (uuid := next(iter(self._waiting), None)) is None:
                        return
                    xml = self._waiting.pop(uuid)
                    self._in_progress.add(uuid)
                try:
                    # The guest may be gone by now, or too busy to answer.
                    with contextlib.suppress(libvirt.libvirtError):
                        self._measure_guest(connection, uuid, xml)
                finally:
                    self._in_progress.remove(uuid)

    def _measure_guest(self, connection: Any, uuid: str, xml: Element) -> None:
        files = list(_files(connection, xml))
        # An estimate is stored first, because the query to QEMU may never return.
        if self._known.get(uuid, _UNKNOWN).is_estimate:
            sizes = [_size_without_qemu(connection, file) for file in files]
            self._store(uuid, sizes, is_estimate=bool(files))
        domain = connection.lookupByUUIDString(uuid)
        if not _is_arriving(domain):
            self._store(uuid, [_size(domain, file) for file in files], is_estimate=False)

    def _store(self, uuid: str, sizes: list[tuple[int, int]], *, is_estimate: bool) -> None:
        size = sum(size for size, _ in sizes)
        unwritten = sum(max(size - taken, 0) for size, taken in sizes)
        with self._lock:
            self._known[uuid] = DiskUsage(size, unwritten, is_estimate)


def _files(connection: Any, xml: Element) -> Iterator[_File]:
    """Yields the disks that are files, whether they are named by path or as a pool's volume."""
    for disk in xml.iterfind("devices/disk[@device='disk']"):
        target, source = disk.find("target"), disk.find("source")
        if target is None or source is None:
            continue
        is_qcow2 = disk.find("driver[@type='qcow2']") is not None
        if disk.get("type") == "file" and "file" in source.attrib:
            yield _File(target.attrib["dev"], source.attrib["file"], is_qcow2)
        elif "pool" in source.attrib:
            # A missing pool takes no space, and must not hide the guest's other disks.
            with contextlib.suppress(libvirt.libvirtError):
                pool = fromstring(connection.storagePoolLookupByName(source.get("pool")).XMLDesc())
                if pool.get("type") in _LOCAL_FILE_POOLS:
                    path = os.path.join(pool.findtext("target/path", ""), source.attrib["volume"])
                    yield _File(target.attrib["dev"], path, is_qcow2)


def _is_arriving(domain: Any) -> bool:
    """Returns whether the guest is starting or migrating in, when libvirt blocks queries to it."""
    return tuple(domain.state()) in (
        (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_STARTING_UP),
        (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_MIGRATION),
        (libvirt.VIR_DOMAIN_RUNNING, libvirt.VIR_DOMAIN_RUNNING_POSTCOPY),
    )


def _size(domain: Any, file: _File) -> tuple[int, int]:
    """Returns the disk's virtual size and the space that its file takes on the host, in bytes."""
    try:
        capacity, allocation, physical = domain.blockInfo(file.target)
    except libvirt.libvirtError as error:
        if error.get_error_code() == libvirt.VIR_ERR_OPERATION_TIMEOUT:
            raise
        # The file may be missing, or a stopped guest may not have resolved its volumes.
        return _size_without_qemu(domain.connect(), file)
    try:
        return capacity, os.stat(file.path).st_blocks * _STAT_BLOCK_BYTES
    except OSError:
        # One of libvirt's two figures is the space that the file takes. The other is the file's
        # length or, for a running guest's raw disk, the highest offset written. The lesser of the
        # two is never too high.
        return capacity, min(allocation, physical)


def _size_without_qemu(connection: Any, file: _File) -> tuple[int, int]:
    """Estimates what `_size` returns, from the storage pool or else from the file itself.

    A pool knows the virtual size of any volume. A file's length equals that only if it is raw.
    """
    with contextlib.suppress(libvirt.libvirtError):
        _, capacity, allocation = connection.storageVolLookupByPath(file.path).info()
        return capacity, allocation
    with contextlib.suppress(OSError):
        status = os.stat(file.path)
        return _size_in_header(file) or status.st_size, status.st_blocks * _STAT_BLOCK_BYTES
    return 0, 0


def _size_in_header(file: _File) -> int | None:
    """Returns the virtual size of a qcow2 file that the agent may read."""
    if file.is_qcow2:
        with contextlib.suppress(OSError, struct.error), open(file.path, "rb") as stream:
            magic, size = _QCOW2_HEADER.unpack(stream.read(_QCOW2_HEADER.size))
            return size if magic == _QCOW2_MAGIC else None
    return None
