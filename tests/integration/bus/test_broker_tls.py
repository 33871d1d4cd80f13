"""Every program reaches a real broker over TLS, under the same options and with the same checks."""

import contextlib
import re

import kombu.connection
import oslo_messaging
import pytest

from scheduler_worker.bus.rpc import broker
from scheduler_worker.bus.rpc.transport import check_config, create_transport, rpc_url
from scheduler_worker.client import Client, ConfigError, SchedulerUnavailable
from tests.support.builders import load_conf, report
from tests.support.certificates import certificate
from tests.support.manage import manage
from tests.support.project import TOP
from tests.support.servers import LOOPBACK
from tests.support.site import SMALL, status
from tests.support.waiting import wait_until

RABBIT = "oslo_messaging_rabbit"
MANUAL = TOP / "docs/install.rst"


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


@pytest.mark.filterwarnings("ignore:ssl.PROTOCOL_TLSv1_2 is deprecated")
def test_a_self_signed_broker_is_reached_under_ssl_version(listen, site, tmp_path):
    use(site, listen("DNS:elsewhere.invalid"), ssl_version="TLSv1_2")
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

    advice = MANUAL.read_text().partition("\nTLS\n---\n")[2].partition("\n---")[0]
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
