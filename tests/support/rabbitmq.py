"""A private RabbitMQ node, which shares nothing with one that the machine may run."""

import contextlib
import os
import re
import secrets
import subprocess
from pathlib import Path

from tests.support.processes import Process
from tests.support.servers import (
    LOOPBACK,
    NotInstalled,
    NotWanted,
    Server,
    find_program,
    free_port,
    is_listening,
)
from tests.support.waiting import DEADLINE, wait_until

_QUORUM = {"rabbit_quorum_queue": True, "rabbit_transient_quorum_queue": True}
# Options of [oslo_messaging_rabbit].
QUEUE_TYPES = {
    "classic": {},
    "quorum": _QUORUM,
    "stream": _QUORUM | {"rabbit_stream_fanout": True, "rabbit_qos_prefetch_count": 10},
    "compressed": {"kombu_compression": "gzip"},
}
# What kolla-ansible writes since 2025.1.
KOLLA = QUEUE_TYPES["stream"] | {
    "use_queue_manager": True,
    "rabbit_qos_prefetch_count": 1,
    "heartbeat_in_pthread": False,
}

_ERLANG_FLAGS = (
    "-kernel inet_dist_use_interface {127,0,0,1}"
    # Idle schedulers sleep rather than spin.
    " +sbwt none +sbwtdcpu none +sbwtdio none"
)
# Erlang yields the CPU so readily that busy neighbours starve it, unless it has a session of its
# own. No signal to the test run reaches it there, so it ends when its standard input closes.
_LIFELINE = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$0" </dev/null 3<&-'


class RabbitMQ(Server):
    # Searched before PATH, where Debian has a wrapper that insists on the system's node.
    folders = ("/usr/lib/rabbitmq/bin", "/usr/lib*/erlang/bin", "/usr/lib*/erlang/erts-*/bin")

    def install(self):
        server = find_program("rabbitmq-server", *self.folders)
        self._erl_call = find_program("erl_call", *self.folders)
        self._erlang_port, self._mapper_port = free_port(), free_port()
        mapper = find_program("epmd", *self.folders)
        self._mapper = Process(
            [mapper, "-address", LOOPBACK, "-port", self._mapper_port],
            self.directory / "epmd.log",
        )
        self._cookie = secrets.token_hex()
        files = {
            ".erlang.cookie": self._cookie,
            "enabled_plugins": "[].",
            "env.conf": "",
            "rabbitmq.conf": f"listeners.tcp.1 = {LOOPBACK}:{self.port}\n",
        }
        for name, text in files.items():
            (self.directory / name).touch(0o600)
            (self.directory / name).write_text(text)
        self._lifeline = os.pipe()
        options = {"env": self._environment(), "stdin": self._lifeline[0]}
        return ["sh", "-c", _LIFELINE, server], options | {"start_new_session": True}

    @property
    def url(self):
        return f"rabbit://guest:guest@{LOOPBACK}:{self.port}/"

    def is_ready(self):
        return is_listening(self.port)

    @contextlib.contextmanager
    def virtual_host(self):
        """The URL of an empty virtual host, with queues and exchanges of its own."""
        name = f"test-{secrets.token_hex(4)}"
        self.evaluate(
            f'ok = rabbit_vhost:add(<<"{name}">>, <<"test">>),'
            "ok = rabbit_auth_backend_internal:set_permissions("
            f'<<"guest">>, <<"{name}">>, <<".*">>, <<".*">>, <<".*">>, <<"test">>).'
        )
        try:
            yield self.url + name
        finally:
            if self.is_running and self.is_ready():
                self.evaluate(f'rabbit_vhost:delete(<<"{name}">>, <<"test">>).')

    @contextlib.contextmanager
    def tls_listener(self, certificate, *, clients_signed_by=None, address=LOOPBACK):
        """`address:port` of one more way in, which speaks TLS with that certificate."""
        port = free_port()
        listener = f'{{"{address}", {port}}}'
        options = f'{{certfile, "{certificate.path}"}}, {{keyfile, "{certificate.key_path}"}}'
        if clients_signed_by:
            options += f', {{cacertfile, "{clients_signed_by.path}"}}'
            options += ", {verify, verify_peer}, {fail_if_no_peer_cert, true}"
        self.evaluate(
            "{ok, _} = application:ensure_all_started(ssl),"
            f"ok = rabbit_networking:start_ssl_listener({listener}, [{options}], 1)."
        )
        try:
            yield f"{address}:{port}"
        finally:
            self.evaluate(f"ok = rabbit_networking:stop_tcp_listener({listener}).")

    def queues_with_readers(self, url):
        host = url.rpartition("/")[2]
        listing = self.evaluate(
            "[binary_to_list(element(4, proplists:get_value(queue_name, Reader)))"
            f' || Reader <- rabbit_amqqueue:consumers_all(<<"{host}">>)].'
        )
        return re.findall(r'"([^"]+)"', listing)

    def evaluate(self, expression):
        """Run Erlang inside the node. Unlike rabbitmqctl, this starts no virtual machine."""
        address = f"{LOOPBACK}:{self._erlang_port}"
        answer = subprocess.run(
            [self._erl_call, "-address", address, "-c", self._cookie, "-R", "-e"],
            input=expression + "\n",
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )
        if not answer.stdout.startswith("{ok"):
            raise RuntimeError(f"RabbitMQ refused {expression}: {answer.stdout}{answer.stderr}")
        return answer.stdout

    def close(self):
        super().close()
        self._mapper.close()
        for end in self._lifeline:
            os.close(end)
        self._lifeline = ()

    def _spawn(self):
        # Left to itself the node would start a port mapper that outlives it.
        self._mapper.start()
        wait_until(lambda: is_listening(self._mapper_port), "Erlang's port mapper")
        super()._spawn()

    def _environment(self):
        erl = find_program("erl", *self.folders)
        return {
            "HOME": self.directory,
            # The server runs the first `erl` that it finds.
            "PATH": os.pathsep.join([os.path.dirname(erl), *os.get_exec_path()]),
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": self._mapper_port,
            "RABBITMQ_NODENAME": f"test{self.port}@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": LOOPBACK,
            "RABBITMQ_NODE_PORT": self.port,
            "RABBITMQ_DIST_PORT": self._erlang_port,
            "RABBITMQ_MNESIA_BASE": self.directory / "mnesia",
            "RABBITMQ_LOG_BASE": self.directory / "log",
            "RABBITMQ_PID_FILE": self.directory / "pid",
            "RABBITMQ_CONFIG_FILE": self.directory / "rabbitmq.conf",
            "RABBITMQ_CONF_ENV_FILE": self.directory / "env.conf",
            "RABBITMQ_ADVANCED_CONFIG_FILE": self.directory / "advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.directory / "enabled_plugins",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": _ERLANG_FLAGS,
        }


class RabbitMQ4(RabbitMQ):
    """conda-forge's build, with its own Erlang, in the prefix that RABBITMQ4_HOME names."""

    def __init__(self):
        if not (home := os.environ.get("RABBITMQ4_HOME")):
            raise NotWanted("RABBITMQ4_HOME is not set")
        self.folders = [
            str(Path(home, "lib", each).absolute()) for each in ("rabbitmq/sbin", "erlang/bin")
        ]
        # Or else the one on PATH would be tested in its place.
        if not Path(self.folders[0], "rabbitmq-server").exists():
            raise NotInstalled(f"rabbitmq-server is not installed in {home}")
        super().__init__()
