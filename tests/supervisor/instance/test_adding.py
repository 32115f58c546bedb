"""Instances that are added and removed while the supervisor runs."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from durafold import Refused
from durafold.supervisor.config import loading
from durafold.supervisor.instance import added
from tests.end_to_end.project import Project, alive, kill, program, running_in
from tests.supervisor.instance.site import Host, until
from tests.support.invoking import invoke
from tests.support.programs import contents

pytestmark = pytest.mark.thorough


@pytest.fixture
def add(site):
    """Adds a host, or with `host` asks again. What is left is removed after the test."""
    names = set()

    def add(host=None, replace=False, **table):
        host = host or f"a{os.urandom(4).hex()}.test"
        names.add(host)
        (site.folder / host).mkdir(exist_ok=True)
        settings = {"command": program("notes"), "cwd": host, **table}
        site.client.ask("instance.add", host=host, settings=settings, replace=replace)
        return Host(site, host)

    top = site.top
    yield add
    site.top = top
    for hold in site.folder.glob("*/hold-*"):
        hold.unlink()
    for row in site.client.ask("instance.list")["instances"]:
        if row["added"]:
            site.client.ask("instance.remove", host=row["host"], force=True)


def refusal(ask, *arguments, **options):
    with pytest.raises(Refused) as raised:
        ask(*arguments, **options)
    return raised.value


def holding(site, secret):
    """The folders of the data folder that have it in a file."""
    found = (path for path, data in contents(site.data).items() if secret.encode() in data)
    return {path.relative_to(site.data).parts[0] for path in found}


def test_an_added_instance_serves_at_once_and_is_removed_with_its_data_in_the_replica(site, add):
    owner, before = site.owner, len(running_in(site.folder))
    table = {"replica": "replicas", "env": {"TOKEN": "hunter2", "LAST_WORDS": "bye"}}
    host = add(**table)
    host.write("one")
    assert host.get("/env")["TOKEN"] == "hunter2" and holding(site, "hunter2") == {"specs"}
    removed = host.ask("remove")
    assert (removed["state"], removed["database"]) == ("removed", None)
    assert host.request()[0] == 404 and len(running_in(site.folder)) == before
    assert not site.client.ask("instance.list")["instances"]
    assert not list((site.store / "_claims").glob(f"{host.name}/*"))
    assert host.ask("remove") == removed
    until(lambda: not list(filter(_has_token, (site.data / "specs").iterdir())), "the sweep")
    assert add(host.name, **table).get() == ["one", "bye"]
    assert site.owner == owner


def _has_token(path):
    try:
        return b"hunter2" in path.read_bytes()
    except FileNotFoundError:
        return False


def test_without_a_replica_a_removal_keeps_the_database_and_says_where(site, add):
    host = add()
    host.write("one")
    assert host.ask("remove")["database"] == str(host.database)
    assert host.local_notes() == ["one"]


def test_a_removal_waits_for_a_store_that_is_away_and_survives_a_kill(site, add):
    store, away = site.folder / "flaky", site.folder / "away"
    host = add(replica="flaky", replica_timeout="2s", env={"LAST_WORDS": "bye"})
    host.write("one")
    pid = host.row()["pid"]
    store.rename(away)
    store.write_text("not a folder")
    assert host.refusal("remove").code == "not_replicated"
    assert not alive(pid) and host.request()[0] == 404
    assert host.row()["state"] == "removing" and host.local_notes() == ["one", "bye"]
    assert host.refusal("wake").code == "unknown_instance"
    store.unlink()
    away.rename(store)
    kill(site.owner)
    until(lambda: not site.client.ask("instance.list")["instances"], "the removal")
    assert not host.database.exists()
    assert add(host.name, replica="flaky").get() == ["one", "bye"]


def test_an_add_calls_off_a_removal_that_is_under_way(site, add):
    host = add()
    host.write("one")
    with ThreadPoolExecutor(1) as pool:
        with host.held_at("stop"):
            removal = pool.submit(host.refusal, "remove")
            host.steps(at_least=2)
            add(host.name)
        assert removal.result().code == "removal_cancelled"
    assert host.get() == ["one"]


def test_an_add_is_repeated_safely_and_changes_settings_only_when_told_to(site, add):
    host = add(env={"A": "1"})
    pid = host.ask("wake")["pid"]
    assert add(host.name, env={"A": "1"}).row()["pid"] == pid
    assert refusal(add, host.name, env={"A": "refused-value"}).code == "instance_exists"
    assert not holding(site, "refused-value")
    assert add(host.name, env={"A": "2"}, replace=True).get("/env")["A"] == "2"


def test_a_host_is_the_configs_or_was_added_and_never_both(site, add):
    configured, new = site.add(replica=None), add()
    assert refusal(add, configured.name).code == "instance_in_config"
    assert configured.refusal("remove").code == "instance_in_config"
    owner, site.instances[new.name] = site.owner, site.instances[configured.name]
    clash = refusal(site.reapply)
    assert clash.code == "instance_added" and f"instance remove {new.name}" in str(clash)
    assert site.owner == owner and new.get() == []
    assert str(clash) in invoke("check", "-c", site.config, status=2).err
    new.ask("remove")
    site.reapply()
    assert new.row()["added"] is False


def test_an_added_instance_outlasts_up_a_kill_and_down_and_follows_the_config(site, add):
    site.top += "\n[tier.small]\npids = 500"
    site.reapply()
    host = add(tier="small")
    host.write("one")
    pid = host.row()["pid"]
    site.run("up", "-d")
    kill(site.owner)
    assert host.row()["pid"] == pid and add().get() == []
    site.top = site.top.replace("eu-west", "eu-north")
    site.reapply()
    until(lambda: host.row()["pid"] not in (pid, None), "a restart")
    assert host.get("/env")["DURAFOLD_REGION"] == "eu-north"
    site.run("down")
    top, site.top = site.top, ""
    site._write()
    assert "there is no tier 'small'" in site.run("up", "-d", status=1).stderr
    site.assert_nothing_runs()
    site.top = top
    site.start()
    assert host.get() == ["one"]


@pytest.mark.parametrize(
    ("host", "settings", "words"),
    [
        ("a.test", {"comand": "x"}, 'comand: unknown key: did you mean "command"?'),
        ("a.test", {"command": "x", "tier": "none"}, "there is no tier 'none'"),
        ("a.test", {"command": "x", "user": "root"}, "user: unknown key"),
        ("a.test", {"command": None}, "command: give a line"),
        ("a.test", {"command": "x", "idle_timeout": -(10**400)}, "over 64 bits"),
        ("a.test", {"command": "x" * 300_000}, "at most 256 KiB"),
        ("a.test", {"command": "x", "replica": "s3://id:key@bucket"}, "keep keys out of the URL"),
        ("../a", {"command": "x"}, "give a host name"),
    ],
)
def test_settings_with_a_mistake_are_refused_as_in_a_config(_site, host, settings, words):
    error = _site.refusal("instance.add", host=host, settings=settings)
    assert error.code == "bad_settings" and words in str(error)


def test_a_host_that_a_process_has_a_route_for_is_not_added(tmp_path):
    project = Project(tmp_path)
    web = {"command": "true", "policy": "proxied", "route": "shop.test/api"}
    project.configure('[proxy]\nlisten = "127.0.0.1:0"', web=web)
    shared = loading.load(str(project.config)).plan.instances.shared
    assert (
        refusal(added.check, shared, {"Shop.test": {"command": "x"}}, "all").code == "host_routed"
    )


def test_the_command_takes_a_file_and_options(site, add):
    settings = f'env = {{ A = "1" }}\r\ncommand = {json.dumps(program("notes"))}\r\n'
    (site.folder / "settings.toml").write_bytes(settings.encode("utf-16"))
    arguments = "cli.test", "--settings", "settings.toml", "--idle-timeout", "1h"
    assert site.run("instance", "add", *arguments).stdout == "cli.test  asleep\n"
    assert Host(site, "cli.test").get("/env")["A"] == "1"
    assert invoke("env", "cli.test", "-c", site.config, "--json").json["shadowed"] == []
    assert "its database stays at" in site.run("instance", "remove", "cli.test").stdout


def test_an_add_warns_of_a_program_that_is_not_there(site, add):
    said = site.client.ask("instance.add", host="typo.test", settings={"command": ["pyhton"]})
    assert said["warnings"] == ["instance typo.test: pyhton is not on its PATH"]
    assert said["warnings"][0] in invoke("check", "-c", site.config).out


def test_up_and_check_warn_of_an_added_instances_lost_or_broken_env_file(site, add):
    (file := site.folder / "added.env").write_text("A=1\n")
    host = add(env_file="added.env")
    file.write_text('A="never closed\n')
    assert f"{host.name}: no start or change" in invoke("check", "-c", site.config).out
    file.unlink()
    assert f"{host.name}: the env file {file} does not exist" in site.run("up", "-d").stderr
