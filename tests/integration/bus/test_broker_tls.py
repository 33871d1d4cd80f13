"""Every program reaches a real broker over TLS, under the same options and with the same checks."""

import contextlib
import re
import shutil
import subprocess
import sys

import kombu.connection
import oslo_messaging
import pytest
from kombu.exceptions import OperationalError

from scheduler_worker.bus.rpc import broker
from scheduler_worker.bus.rpc.transport import check_config, create_transport, rpc_url
from scheduler_worker.client import Client, ConfigError, SchedulerUnavailable
from tests.support.builders import load_conf, report
from tests.support.certificates import certificate
from tests.support.manage import manage
from tests.support.processes import write_config
from tests.support.project import TOP
from tests.support.servers import LOOPBACK, find_program
from tests.support.site import SMALL, status
from tests.support.waiting import DEADLINE, wait_until

RABBIT = "oslo_messaging_rabbit"
MANUAL = TOP / "docs/reference/tls.rst"
WRONG_NAME = "IP address mismatch.* Call the broker in transport_url by a name"
SENDERS = {
    "notifications": """
import sys, types
from scheduler_worker import conf
from scheduler_worker.openstack import notifications, payloads
payloads.legacy_payload = dict
request = types.SimpleNamespace(nova_spec={}, request_id="r", project_id="p", user_id="u")
notifications.Notifications(conf.load(sys.argv[1:])).send("start", request)
""",
    "publish_errors": """
import logging, sys
from oslo_config import cfg
from oslo_messaging import Notifier, get_notification_transport
from scheduler_worker import conf
from scheduler_worker.bus.rpc.transport import check_config
from scheduler_worker.cmd import lifecycle
lifecycle.set_up_logging(conf.load(sys.argv[1:], check_config))
# Our log leaves out the text of the library's exceptions.
logging.getLogger("oslo_messaging.notify.messaging").addFilter(lambda each: print(each.exc_info))
# This is how the library's handler sends an error.
Notifier(get_notification_transport(cfg.CONF), "error.publisher").error({}, "error", {})
""",
}


@pytest.fixture
def authority(tmp_path):
    return certificate(tmp_path, "authority")


@pytest.fixture
def listen(rabbitmq, transport_url, tmp_path):
    """Opens a TLS port with a new certificate, and returns the URL of the test's virtual host.

    Tests name it before `site`, so that their workers stop before the port closes.
    """
    with contextlib.ExitStack() as stack:

        def opened(valid_for, issuer=None, **options):
            own = certificate(tmp_path, "broker", valid_for=valid_for, issuer=issuer)
            address = stack.enter_context(rabbitmq.tls_listener(own, **options))
            return transport_url.replace(f"{LOOPBACK}:{rabbitmq.port}", address)

        yield opened


def use(site, url, **options):
    site.options["DEFAULT"]["transport_url"] = url
    site.options[RABBIT] |= {"ssl": True} | options


def assert_all_connect(site):
    """The worker, a publisher, a caller and scheduler-manage."""
    site.hosts(report("a"))
    worker = site.worker(wait=False)
    wait_until(lambda: worker.takes_calls and status(worker)["hosts"])
    assert site.client().select(**SMALL)[0].host == "a"
    assert manage("--config-file", *site.conf().config_file, "status")[0] == 0


def assert_none_connects(site, complaint):
    with pytest.raises(SchedulerUnavailable, match=complaint), Client(site.conf()) as client:
        client.status()
    exit_status, _, error = manage("--config-file", *site.conf().config_file, "status")
    assert exit_status == 1
    assert re.search(complaint, error)


@pytest.fixture
def trusted(authority, monkeypatch, tmp_path):
    """An authority that the system trusts. As on some systems, there is only a directory."""
    directory = tmp_path / "authorities"
    directory.mkdir()
    shutil.copy(authority.path, directory)
    subprocess.run([find_program("openssl"), "rehash", directory], check=True)
    monkeypatch.setenv("SSL_CERT_DIR", str(directory))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    return authority


@pytest.mark.parametrize(
    "options",
    [{}, {"ssl_version": "TLSv1_2"}, {"ssl_version": "TLSv1_2", "ssl_ca_file": ""}],
    ids=["by default", "with ssl_version", "with ssl_version and an empty ssl_ca_file"],
)
@pytest.mark.parametrize("is_signed", [True, False], ids=["wrong name", "self-signed"])
def test_with_no_ca_file_the_name_and_the_signature_are_checked(
    listen, site, trusted, options, is_signed
):
    url = listen("DNS:elsewhere.invalid", trusted) if is_signed else listen(f"IP:{LOOPBACK}")
    use(site, url, **options)
    complaint = WRONG_NAME if is_signed else "self.signed certificate.* ssl_ca_file"
    assert_none_connects(site, complaint)
    with pytest.raises(OperationalError, match=complaint):
        broker.queue_state(site.conf(), "scheduler")


@pytest.mark.parametrize("spelling", ["rabbit://{}?ssl=true", "kombu+amqps://{}"])
def test_a_client_with_only_a_url_checks_the_name(listen, trusted, spelling):
    url = spelling.format(listen("DNS:elsewhere.invalid", trusted).removeprefix("rabbit://"))
    with pytest.raises(SchedulerUnavailable, match=WRONG_NAME), Client(url) as client:
        client.status()


def test_a_workers_log_says_what_to_do_about_a_wrong_name(listen, trusted, start_worker):
    url = listen("DNS:elsewhere.invalid", trusted)
    worker = start_worker({"DEFAULT": {"transport_url": url}, RABBIT: {"ssl": True}}, wait=False)
    wait_until(lambda: re.search(WRONG_NAME, worker.log))


@pytest.mark.parametrize("sender", ["notifications", "publish_errors"])
def test_a_broker_for_notifications_has_its_name_checked(listen, trusted, tmp_path, sender):
    url = listen("DNS:elsewhere.invalid", trusted)
    sections = {
        RABBIT: {"ssl": True},
        "oslo_messaging_notifications": {"driver": "messagingv2", "transport_url": url, "retry": 0},
    }
    path = write_config(tmp_path / "notifying.conf", sections)
    command = [sys.executable, "-c", SENDERS[sender], "--config-file", path]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=False)
    assert re.search(WRONG_NAME, ran.stdout + ran.stderr), ran.stdout + ran.stderr


@pytest.mark.filterwarnings("ignore:ssl.PROTOCOL_TLSv1_2 is deprecated")
@pytest.mark.parametrize("options", [{}, {"ssl_version": "TLSv1_2"}], ids=str)
def test_a_broker_that_the_system_trusts_is_reached(listen, site, trusted, options, tmp_path):
    use(site, listen(f"IP:{LOOPBACK}", trusted), **options)
    assert_all_connect(site)

    shadow = site.worker(DEFAULT={"state_path": tmp_path / "shadow"}, scheduler={"shadow": True})
    wait_until(lambda: not shadow.problems())


def test_a_broker_that_no_trusted_authority_has_signed_is_refused(listen, site, authority):
    use(site, listen(f"IP:{LOOPBACK}"), ssl_ca_file=authority.path)
    assert_none_connects(site, "self.signed certificate")


def test_a_client_certificate_is_shown_to_a_broker_that_wants_one(
    listen, site, authority, tmp_path
):
    url = listen(f"IP:{LOOPBACK}", authority, clients_signed_by=authority)
    use(site, url, ssl_ca_file=authority.path, tls_maximum_version="1.2")
    assert_none_connects(site, "handshake failure")

    own = certificate(tmp_path, "scheduler", issuer=authority)
    use(site, url, ssl_cert_file=own.path, ssl_key_file=own.key_path)
    assert_all_connect(site)


def test_a_wrong_name_is_refused_until_the_url_has_the_certificates(listen, site, authority):
    url = listen("DNS:localhost", authority)
    use(site, url, ssl_ca_file=authority.path, ssl_enforce_hostname_verification=False)
    assert_none_connects(site, "IP address mismatch")
    checked = manage("--config-file", *site.conf().config_file, "config", "check")
    assert "ssl_enforce_hostname_verification" in checked.out
    assert "transport_url" in checked.out

    use(site, url.replace(LOOPBACK, "localhost"))
    assert_all_connect(site)


@pytest.mark.parametrize("is_signed", [True, False], ids=["signed", "self-signed"])
def test_the_manuals_way_round_a_wrong_name_still_checks_the_signature(
    listen, site, authority, is_signed, monkeypatch
):
    url = listen("DNS:elsewhere.invalid", authority if is_signed else None)
    use(site, url, ssl_ca_file=authority.path, ssl_version="TLSv1_2")

    advice = MANUAL.read_text()
    for name, value in re.findall(r"^    (\w+) = ?(.*)$", advice, re.MULTILINE):
        site.options[RABBIT][name] = value
    for name, value in re.findall(r"^    (\w+)=(.*)$", advice, re.MULTILINE):
        monkeypatch.setenv(name, str(authority.path) if value.endswith(".pem") else value)

    if is_signed:
        assert_all_connect(site)
    else:
        assert_none_connects(site, "self.signed certificate")


def test_each_broker_of_a_cluster_is_checked_against_its_own_name(
    listen, site, authority, rabbitmq, tmp_path
):
    its_own = certificate(tmp_path, "down", valid_for="IP:127.0.0.2", issuer=authority)
    with rabbitmq.tls_listener(its_own, address="127.0.0.2") as down:
        url = listen(f"IP:{LOOPBACK}", authority).replace("//", f"//guest:guest@{down},")
    use(site, url, ssl_ca_file=authority.path)
    assert_all_connect(site)


class Intercepted(Exception):
    pass


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("rabbit:///cloud", {}),
        ("rabbit://me:p%40ss@[::1]/%2F", {"ssl": True, "heartbeat_timeout_threshold": 0}),
        ("rabbit://me:pw@mq:5671/?ssl=true&ssl_version=sslv23", {"rabbit_login_method": "PLAIN"}),
        ("rabbit://mq/", {"ssl": True, "tls_minimum_version": "1.3", "tls_maximum_version": "1.3"}),
        ("rabbit://mq/", {"ssl": True, "ssl_cert_file": __file__, "ssl_key_file": __file__}),
        ("rabbit://localhost/", {"ssl": True, "ssl_ca_file": __file__}),
        ("rabbit://a:b@mq1,a:b@mq2/", {"ssl": True, "ssl_ca_file": __file__}),
        ("rabbit://mq/", {"ssl_ca_file": __file__, "kombu_failover_strategy": "shuffle"}),
    ],
)
def test_our_own_connections_have_the_settings_of_the_librarys(url, options, monkeypatch):
    """Neither is opened: the library is stopped as soon as it has made its own."""
    conf = load_conf({"DEFAULT": {"transport_url": url}, RABBIT: options})
    check_config(conf)
    ours = broker.connect(conf, rpc_url(conf))

    def intercept(connection, **arguments):
        raise Intercepted(connection)

    def settings(connection):
        brokers = [connection.clone(hostname=each, alternates=None) for each in connection.alt]
        names = "hostname", "port", "userid", "password", "virtual_host"
        return (
            {tuple(map(each.info().get, names)) for each in brokers or [connection]},
            connection.ssl,
            connection.login_method,
            connection.heartbeat,
            connection.info()["failover_strategy"],
        )

    monkeypatch.setattr(kombu.connection.Connection, "ensure_connection", intercept)
    transport = create_transport(conf, rpc_url(conf))
    with pytest.raises(Intercepted) as theirs:
        oslo_messaging.get_rpc_client(transport, oslo_messaging.Target(topic="t")).cast({}, "m")
    assert settings(ours) == settings(*theirs.value.args)


@pytest.mark.parametrize(
    "options",
    [{"ssl_version": "TLSv1.2"}, {"ssl_ca_file": "absent.pem"}, {"ssl_key_file": "absent.key"}],
    ids=lambda options: next(iter(options)),
)
def test_a_tls_option_that_cannot_work_is_named_at_the_start(options):
    with pytest.raises(ConfigError, match=rf"\[{RABBIT}\] {next(iter(options))}: "):
        check_config(load_conf({RABBIT: {"ssl": True} | options}))


@pytest.mark.parametrize(
    "options", [{"ssl_version": "TLSv1_2"}, {"ssl_enforce_hostname_verification": False}], ids=str
)
def test_a_deprecated_option_does_not_stop_a_program(options, tmp_path):
    """This needs a new process, as the library's options remember having been read."""
    program = """
import sys
from scheduler_worker import conf
from scheduler_worker.bus.rpc import transport
transport.open_transport(conf.load(sys.argv[1:], transport.check_config))
"""
    path = write_config(tmp_path / "old.conf", {RABBIT: {"ssl": True} | options})
    subprocess.run([sys.executable, "-c", program, "--config-file", path], check=True)
