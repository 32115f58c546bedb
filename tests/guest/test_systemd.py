"""The printed unit under a real systemd, with real cgroup controllers and a real reboot.

It is one test, since a boot takes a while. Each step starts from what the last one left.
"""

import json
import shlex
import sys

import pytest

from tests.guest.machine import ACCOUNT, DISK, Guest, until

UNIT = "durafold-shop.service"
GROUP = f"/sys/fs/cgroup/system.slice/{UNIT}"
PORT = 8000
CONFIG = f"""
[proxy]
listen = {PORT}

[tier.small]
memory = "40MiB"
swap = 0
pids = 20

[process.web]
command = "exec python -I -S -m http.server --bind 127.0.0.1 $PORT"
policy = "proxied"
ready = {{ tcp = true, timeout = "unlimited" }}

[process.db]
command = "trap 'echo db >>stopped; exit' TERM; sleep 9999 & wait"

[process.worker]
command = "trap 'sleep 1; echo worker >>stopped; exit' TERM; sleep 9999 & wait"
after = ["db"]
stop.timeout = "5m"

[process.mailer]
command = ["sleep", "9999"]
"""
GREEDY = """
[process.hog]
command = ["tail", "/dev/zero"]
tier = "small"
containment = "strict"
restart = "never"

[process.pool]
command = "tail /dev/zero; exec sleep 9999"
tier = "small"
containment = "strict"
"""
# This Python and this clone may be in a home folder that the account can't enter. The
# capability to read it takes effect with the first program, so that is `env`.
PROGRAM = "#!/usr/bin/env python\nfrom durafold_projections.cli.main import main\nmain()\n"
MAY_READ_THE_HOST = """[Service]
AmbientCapabilities=CAP_DAC_READ_SEARCH
SecureBits=no-setuid-fixup
TimeoutSec=10min
"""
SQUATTER = f"import socket, time; s = socket.create_server(('127.0.0.1', {PORT})); time.sleep(9999)"


class Shop:
    def __init__(self, guest):
        self.guest = guest
        self.folder = DISK / "shop"

    def run(self, command, **options):
        return self.guest.run(f"cd {shlex.quote(str(self.folder))} && {command}", **options)

    def configure(self, text):
        self.guest.write(self.folder / "durafold.toml", text)

    def unit(self, property):
        return self.run(f"systemctl show --value -p {property} {UNIT}").strip()

    def journal(self):
        return self.run("journalctl --no-pager -o cat")

    def status(self, wanted=lambda status: True):
        def look():
            status = self.guest.ask("status", str(self.folder / ".durafold"))
            return status and status["guardian"] and wanted(status) and status

        return until(look, "a status")

    def rows(self):
        return {row["name"]: row for row in self.status()["processes"]}

    def row(self, name, wanted):
        return until(lambda: wanted(row := self.rows()[name]) and row, f"a change of {name}")

    def pids(self):
        return {name: row["pid"] for name, row in self.rows().items()}

    def states(self):
        return {name: row["state"] for name, row in self.rows().items()}

    def group_of(self, pid):
        return "/sys/fs/cgroup" + self.run(f"cat /proc/{pid}/cgroup").strip().removeprefix("0::")

    def assert_serves(self):
        request = "GET /durafold.toml HTTP/1.0\\r\\n\\r\\n"
        talk = f"exec 3<>/dev/tcp/127.0.0.1/{PORT}; printf '{request}' >&3; cat <&3"
        assert "[process.web]" in self.run(f"bash -c {shlex.quote(talk)}")

    def assert_undisturbed(self, pids):
        assert pids.items() <= self.pids().items()
        assert (self.unit("ActiveState"), self.unit("NRestarts")) == ("active", "0")

    def assert_stopped_in_order(self, workers):
        assert self.run("cat stopped; rm stopped").split() == ["worker"] * workers + ["db"]


def it_starts_although_its_port_is_taken(shop):
    shop.run(f"systemd-run -u squatter {shlex.join([sys.executable, '-I', '-S', '-c', SQUATTER])}")
    until(lambda: f":{PORT:04X} " in shop.run("cat /proc/net/tcp"), "the port to be taken")
    shop.guest.write(DISK / "bin/durafold", PROGRAM)
    shop.run(f"chown -R {ACCOUNT}: . && chmod +x ../bin/durafold")
    shop.run(f"../bin/durafold systemd --run-as {ACCOUNT} >/etc/systemd/system/{UNIT}")
    shop.guest.write(f"/etc/systemd/system/{UNIT}.d/host.conf", MAY_READ_THE_HOST)
    shop.run(f"systemctl enable --now {UNIT}")
    rows = shop.rows().values()
    assert len(rows) == 4 and all(row["ready"] for row in rows)
    assert "4 of 4 processes ready" in (said := shop.unit("StatusText")) and str(PORT) in said
    groups = {shop.group_of(row["pid"]) for row in rows}
    assert len(groups) == 4 and all(it.startswith(f"{GROUP}/") for it in groups)
    assert {shop.run(f"stat -c %U /proc/{row['pid']}").strip() for row in rows} == {ACCOUNT}
    pids = shop.pids()
    shop.run("systemctl stop squatter")
    shop.status(lambda it: it["proxy"]["generations"][-1]["state"] == "serving")
    shop.assert_serves()
    shop.assert_undisturbed(pids)


def a_reload_applies_changes_and_a_wrong_one_harms_nothing(shop):
    pids = shop.pids()
    shop.configure("[process.web\n")
    shop.run(f"systemctl reload {UNIT}", status=1)
    shop.assert_undisturbed(pids)
    shop.configure(CONFIG + GREEDY)
    shop.run(f"systemctl reload {UNIT}")
    assert {"hog", "pool"} <= shop.rows().keys()
    shop.assert_undisturbed(pids)
    assert "differs" not in shop.journal()


def the_kernel_enforces_memory_limits_and_its_kills_are_named(shop):
    pids = {name: pid for name, pid in shop.pids().items() if name not in ("hog", "pool")}
    hog = shop.row("hog", lambda row: row["state"] in ("exited", "failed"))
    assert hog["last_exit"]["signal"] == "SIGKILL" and hog["last_exit"]["cause"]["reason"] == "oom"
    pool = shop.row("pool", lambda row: row["oom_kills"])
    assert (pool["state"], pool["generation"], pool["oom_kills"]["count"]) == ("running", 1, 1)
    limits = shop.run(f"cd {shop.group_of(pool['pid'])}; cat memory.max memory.swap.max pids.max")
    assert limits.split() == [str(40 << 20), "0", "20"]
    lines = {it.split()[0]: it for it in shop.run("durafold status").splitlines() if it}
    for name in ("hog", "pool"):
        why = shop.run(f"durafold why {name}").splitlines()[0]
        assert all("OOM" in it and "40 MiB" in it for it in (lines[name], why)), (lines, why)
        until(
            lambda name=name: any(
                it.startswith(f"durafold: {name} ") and "OOM" in it
                for it in shop.journal().splitlines()
            ),
            f"the journal to tell of {name}",
        )
    assert "OOM" not in lines["db"]
    assert "oom_kill 0" in shop.run(f"cat {shop.group_of(pids['db'])}/memory.events")
    shop.assert_undisturbed(pids)


def kills_and_hangups_disturb_no_child(shop):
    pids = shop.pids()
    shop.run(f"systemctl kill --kill-whom=main -s HUP {UNIT}")
    for roles in (["owner"], ["guardian"], ["owner", "guardian"]):
        victims = {role: shop.status()[role] for role in roles}
        numbers = " ".join(str(it["pid"]) for it in victims.values())
        shop.run(f"kill -STOP {numbers}; kill -KILL {numbers}")
        shop.status(lambda it, gone=victims: all(it[role] != gone[role] for role in gone))
        shop.assert_serves()
    shop.run(f"kill -KILL {(killed := pids.pop('mailer'))}")
    shop.row("mailer", lambda row: row["pid"] not in (None, killed))
    until(lambda: "durafold: mailer restarted" in shop.journal(), "the journal to tell of it")
    shop.assert_undisturbed(pids)


def stop_and_scale_outlast_a_reboot(shop):
    shop.configure(CONFIG)
    shop.run("durafold stop mailer && durafold scale worker 2")
    shop.guest.reboot()
    until(lambda: shop.unit("ActiveState") == "active", "the unit to start by itself")
    shop.assert_stopped_in_order(workers=2)
    running = dict.fromkeys(("web", "db", "worker#0", "worker#1"), "running")
    assert shop.states() == {**running, "mailer": "stopped"}
    shop.assert_serves()


def if_its_main_process_is_killed_systemd_starts_all_once_more(shop):
    states, pids = shop.states(), shop.pids()
    shop.run(f"systemctl kill --kill-whom=main -s KILL {UNIT}")
    until(lambda: (shop.unit("NRestarts"), shop.unit("ActiveState")) == ("1", "active"), "a start")
    until(lambda: shop.states() == states, "the same processes")
    assert not {*pids.values()} & {*shop.pids().values()} - {None}
    assert shop.run("cat /proc/[0-9]*/comm", status=None).split().count("sleep") == 3
    shop.assert_serves()


def it_stops_in_order_and_leaves_nothing(shop):
    shop.run(f"systemctl stop {UNIT}")
    shop.assert_stopped_in_order(workers=2)
    assert (shop.unit("ActiveState"), shop.unit("Result")) == ("inactive", "success")
    assert json.loads(shop.run("durafold status --json"))["supervisor"] == "down"
    assert ACCOUNT not in shop.run("stat -c %U /proc/[0-9]*", status=None)
    shop.run(f"test ! -e {GROUP}")


@pytest.mark.thorough
@pytest.mark.timeout(1800)
def test_the_unit_under_a_real_systemd(tmp_path):
    with Guest(tmp_path).running() as guest:
        assert guest.run("cat /proc/1/comm; ls /sys/class/net").split() == ["systemd", "lo"]
        guest.run(f"touch {shlex.quote(str(tmp_path))}/escaped", status=1)
        shop = Shop(guest)
        shop.configure(CONFIG)
        try:
            it_starts_although_its_port_is_taken(shop)
            a_reload_applies_changes_and_a_wrong_one_harms_nothing(shop)
            the_kernel_enforces_memory_limits_and_its_kills_are_named(shop)
            kills_and_hangups_disturb_no_child(shop)
            stop_and_scale_outlast_a_reboot(shop)
            if_its_main_process_is_killed_systemd_starts_all_once_more(shop)
            it_stops_in_order_and_leaves_nothing(shop)
        except AssertionError:
            print(shop.journal(), shop.run("cat .durafold/run/diagnostics.txt", status=None))
            raise
