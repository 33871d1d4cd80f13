"""`maintenance run` and the advice for stuck servers, in a real cloud."""

import json
import re
import shlex
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.releases.admin import HOST, HOSTS
from tests.support.manage import manage
from tests.support.processes import Process, script
from tests.support.waiting import wait_until

# It notes what Nova has on its host, and then stays for as long as there is a file named "stall".
HOOK = """
import json, os, pathlib, sys, time, urllib.request

url, folder, host = sys.argv[1:]
headers = {"X-Auth-Token": "admin", "OpenStack-API-Version": "compute 2.68"}
request = urllib.request.Request(f"{url}/servers?all_tenants=1&host={host}", headers=headers)
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
seen = {"host": host, "servers": json.load(opener.open(request))["servers"], "pid": os.getpid()}
with open(f"{folder}/seen", "a") as log:
    print(json.dumps(seen), file=log)
print("The hook has started.", flush=True)
while pathlib.Path(folder, "stall").exists():
    time.sleep(0.1)
"""


@pytest.fixture
def flags(admin):
    """The config and the credentials. The cloud is empty before the test, and after it."""
    admin.delete_servers()
    login = "--os-auth-type", "admin_token", "--os-endpoint", admin.nova.url, "--os-token", "admin"
    yield *admin.cloud.services["scheduler-worker"].command[1:], *login
    admin.delete_servers()
    for host in HOSTS:
        admin.set_status(host, "enabled")
    admin.wait_for_hosts(len(HOSTS))


@pytest.mark.long
def test_a_run_that_is_killed_at_each_step_takes_every_host_through_its_hook(
    admin, flags, tmp_path
):
    apart = admin.boot_many(2, hints=admin.group_hint("anti-affinity"))
    pinned = admin.boot(admin.flavor({"hw:cpu_policy": "dedicated"}), name="pinned")
    stopped = [admin.act(admin.boot(host=host), "os-stop", status="SHUTOFF") for host in HOSTS]
    hook = shlex.join([sys.executable, "-c", HOOK, admin.nova.url, str(tmp_path)])
    words = [*flags, "maintenance", "run", "patch", "--exec", hook]
    flavor, is_over, arrivals = admin.flavor(vcpus=1, ram=64, disk=1), threading.Event(), []

    def keep_booting():
        # Each server makes the run longer, so on a slow machine they must not keep coming.
        while len(arrivals) < 15 and not is_over.wait(6):
            arrivals.append(admin.boot(flavor))

    def command(number):
        (folder := tmp_path / f"command-{number}").mkdir()
        return Process([script("scheduler-manage"), *words], folder / "log", cwd=folder)

    def seen():
        return list(map(json.loads, (tmp_path / "seen").read_text().splitlines()))

    def has_begun_a_cold_migration():
        paths = (f"/os-migrations?instance_uuid={each['id']}" for each in stopped)
        return any(admin.nova("GET", path)["migrations"] for path in paths)

    with ThreadPoolExecutor() as threads:
        booting = threads.submit(keep_booting)
        try:
            (tmp_path / "stall").touch()
            with command(1) as first:
                wait_until(has_begun_a_cold_migration, "a cold migration")
                first.kill()
            with command(2) as second:
                second.wait_for_log("The hook has started.")
                status, out, err = manage(*words)
                assert (
                    status == 1
                    and f"Wait for `maintenance run patch` (process {second.pid} " in err
                )
                killed = len(seen())
                its_hook = psutil.Process(seen()[-1]["pid"])
                second.send_signal(9)
                wait_until(lambda: not its_hook.is_running() or its_hook.status() == "zombie")
            (tmp_path / "stall").unlink()
            with command(3) as third:
                third.wait_for_log("Waiting for heartbeats")
                third.kill()
            status, out, err = manage(*words)
        finally:
            is_over.set()
    booting.result()

    assert status == 0 and out.endswith("3 of 3 hosts are done.\n"), out + err
    # The hook that was killed is run again, and no other.
    assert sorted(each["host"] for each in seen()[killed:]) == HOSTS
    assert not any(each["servers"] for each in seen())
    assert f"pinned ({pinned['id']})" in first.log + second.log + third.log + out
    assert len({admin.settled(each, "ACTIVE")[HOST] for each in apart}) == 2
    for server in pinned, *arrivals:
        admin.settled(server, "ACTIVE")
    for server in stopped:
        admin.settled(server, "SHUTOFF")
    assert len(arrivals) > 3
    admin.wait_for_hosts(len(HOSTS))
    assert manage(*flags, "maintenance", "delete", "patch").status == 0


@pytest.mark.long
def test_the_next_step_for_each_stuck_server_frees_its_host(admin, flags):
    hints, host = admin.group_hint("affinity"), "compute1"
    together = [admin.boot(hints=hints, host=host) for _ in range(2)]
    suspended = admin.act(admin.boot(host=host), "suspend", status="SUSPENDED")
    larger = {"flavorRef": admin.flavor(vcpus=4)}
    # Until it is confirmed, the resize keeps room on this host wherever the server has gone.
    resized = admin.act(admin.boot(host=host), "resize", larger, status="VERIFY_RESIZE")
    admin.wait_for_claims()
    drain = *flags, "plan", "drain", host, "--apply", "--yes"

    status, out, _ = manage(*drain)

    assert status == 1
    advice = set(re.findall("`openstack server (.*?)`", out))
    members = " ".join(sorted(each["id"] for each in together))
    assert advice == {
        f"resume {suspended['id']}",
        f"resize confirm {resized['id']}",
        f"shelve --offload {members}",
        "unshelve",
    }
    admin.act(suspended, "resume")
    admin.confirm_resize(resized)
    for server in together:
        admin.shelve(server)
    status, out, err = manage(*drain)
    assert status == 0, out + err
    (new_host,) = {admin.act(server, "unshelve")[HOST] for server in together}
    assert new_host != host != admin.settled(suspended, "ACTIVE")[HOST]
