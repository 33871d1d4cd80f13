"""A private libvirtd that runs QEMU guests under emulation, as an unprivileged user."""

import contextlib
import importlib.util
import json
import os
import pwd
import subprocess
import uuid

import psutil

from tests.support.servers import NotInstalled, Server, find_program

if importlib.util.find_spec("libvirt"):
    import libvirt
    import libvirt_qemu
else:
    libvirt = None


def monitor(guest, command, arguments=None):
    """Give a command to a running guest's QEMU, and return its answer."""
    question = json.dumps({"execute": command, "arguments": arguments or {}})
    return json.loads(libvirt_qemu.qemuMonitorCommand(guest, question, 0))["return"]


class Libvirtd(Server):
    """One host. It listens only on a Unix socket in its own directory, and has no networks."""

    def install(self):
        if libvirt is None:
            raise NotInstalled("libvirt-python is not installed")
        self._emulator = find_program("qemu-system-x86_64")
        self._qemu_img = find_program("qemu-img")
        command = [find_program("libvirtd", "/usr/sbin")]
        self.socket_path = self.directory / "libvirt/libvirt-sock"
        self.uri = f"qemu+unix:///session?socket={self.socket_path}"
        files = {
            # libvirt refuses to migrate between two daemons that have the same UUID.
            "libvirtd.conf": f'host_uuid = "{uuid.uuid4()}"',
            # Otherwise libvirtd starts a log daemon, which would outlive it.
            "qemu.conf": 'stdio_handler = "file"',
        }
        settings = self.directory / "libvirt"
        settings.mkdir()
        for name, text in files.items():
            (settings / name).write_text(f"{text}\n")
        # Run by root, libvirtd would be the system's, and would use the system's directories.
        self._account = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for folder in self.directory, settings:
                os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        folders = ("HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR")
        return command, {"env": dict.fromkeys(folders, self.directory), **self._account}

    def is_ready(self):
        with contextlib.suppress(libvirt.libvirtError):
            return self.socket_path.exists() and bool(self.connect().getVersion())
        return False

    def connect(self):
        return libvirt.open(self.uri)

    def create_disk(self, name, kind, size, *options):
        """Return the path of a new disk image, and the XML that gives it to a guest."""
        path = self.directory / name
        command = [self._qemu_img, "create", "-q", "-f", kind, *options, path, str(size)]
        subprocess.run(command, check=True, cwd=self.directory, **self._account)
        xml = f"""
            <disk type="file" device="disk">
              <driver name="qemu" type="{kind}"/> <source file="{path}"/>
              <target dev="{path.stem}" bus="virtio"/>
            </disk>"""
        return path, xml

    def define(self, xml="<vcpu>1</vcpu>", devices=""):
        """A stopped guest of 64 MiB. Once started, it finds nothing to boot, and idles."""
        name = uuid.uuid4()
        return self.connect().defineXML(f"""
            <domain type="qemu">
              <name>{name.hex[:8]}</name> <uuid>{name}</uuid> <memory unit="MiB">64</memory> {xml}
              <os><type arch="x86_64" machine="pc">hvm</type></os> <features><acpi/></features>
              <devices><emulator>{self._emulator}</emulator> {devices}</devices>
            </domain>""")

    def remove_guests(self):
        for guest in self.connect().listAllDomains():
            guest.undefine()
        for guest in self.connect().listAllDomains():
            guest.destroy()

    def qemu_processes(self):
        """QEMU detaches itself from libvirtd, so it is found by the files that hold its id."""
        found = []
        for path in self.directory.glob("libvirt/qemu/run/*.pid"):
            with contextlib.suppress(psutil.NoSuchProcess):
                if path.stem != "driver":
                    found.append(psutil.Process(int(path.read_text())))
        return found

    def close(self):
        self.kill()
        for process in self.qemu_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        super().close()
