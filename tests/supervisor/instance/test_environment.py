"""What an instance is started with, and what sleeping ones cost."""

import json
import os
import socket
from pathlib import Path

from tests.end_to_end.project import kill_all_in, running_in
from tests.supervisor.instance.site import Site
from tests.support.cgroups import group_of

OWNED = ("HOST", "SOCKET", "DB", "CONTROL_SOCKET", "REGION", "PURGE", "RELEASE", "PORT")


def test_an_instance_gets_the_owned_variables_and_cannot_forge_them(site):
    forged = {f"DURAFOLD_{name}": "forged" for name in OWNED}
    (site.folder / "forged.env").write_text("".join(f"{k}={v}\n" for k, v in forged.items()))
    host = site.add(replica=None, env=forged, env_file="forged.env")
    env = host.get("/env", host=f"{host.name.upper()}.:8080")
    ours = {name: env.get(f"DURAFOLD_{name}") for name in OWNED}
    assert Path(ours["SOCKET"]).is_socket()
    assert ours == {
        **dict.fromkeys(OWNED),
        "HOST": host.name,
        "SOCKET": ours["SOCKET"],
        "DB": str(host.database),
        "CONTROL_SOCKET": ours["SOCKET"] + ".control",
        "REGION": "eu-west",
    }
    assert not [name for name in env if name.startswith("LITESTREAM")]


def test_an_instance_is_told_of_a_cache_in_front(east):
    assert east.add(replica=None).get("/env")["DURAFOLD_PURGE"] == "header"


def test_the_instance_key_of_the_env_file_wins_and_is_reported_unless_it_is_empty(site):
    file, key = site.folder / "key.env", "DURAFOLD_INSTANCE_KEY"
    host = site.add(replica=None, env={key: "of the config"}, env_file=file.name)
    for written, wins, reported in (("file", "file", [key]), ("", "of the config", [])):
        file.write_text(f"{key}={written}\n")
        assert host.get("/env")[key] == wins
        assert json.loads(site.run("env", host.name, "--json").stdout)["shadowed"] == reported
        host.ask("park")


def test_the_socket_and_its_control_socket_can_be_bound_however_long_the_names_are(site):
    host = site.add(".".join(["a" * 60] * 3) + ".test")
    host.write("one")
    path = host.get("/env")["DURAFOLD_CONTROL_SOCKET"]
    with socket.socket(socket.AF_UNIX) as control:
        control.bind(path)
    assert os.stat(os.path.dirname(path)).st_mode & 0o777 == 0o700
    host.ask("park")
    assert not os.path.exists(os.path.dirname(path))
    assert host.get() == ["one"]


def test_a_strict_instance_does_not_wake_without_a_cgroup(site):
    host = site.add(replica=None, containment="strict")
    assert (host.refusal("wake").code, host.steps()) == ("strict_required", [])


def test_an_instance_runs_in_a_group_with_the_limits_of_its_tier(east):
    east.top += '\n[tier.large]\nmemory = "1GiB"'
    host = east.add(replica=None, tier="large")
    group = group_of(host.ask("wake")["pid"])
    (report,) = east.client.ask("preflight", name=f"instance@{host.name}")["processes"]
    assert (report["group"], report["limits"]) == (str(group), {"memory.max": str(1 << 30)})
    host.ask("park")
    assert not group.exists()


def test_a_thousand_sleeping_instances_cost_no_processes(tmp_path):
    try:
        site = Site(tmp_path)
        before = {it.pid for it in running_in(tmp_path)}
        usual = site.instances[site.add(replica=None).name]
        site.instances |= {f"h{n}.test": {**usual, "replica": "store"} for n in range(1000)}
        host = site.add(replica=None)
        rows = site.client.ask("instance.list")["instances"]
        assert [it["state"] for it in rows] == ["asleep"] * 1002
        assert {it.pid for it in running_in(tmp_path)} == before and len(before) == 3
        assert not (site.data / "instances").exists() and not (tmp_path / "store").exists()
        assert host.get() == [] and len(running_in(tmp_path)) == 4
    finally:
        kill_all_in(tmp_path)
