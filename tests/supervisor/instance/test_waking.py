"""Waking and parking, with the real supervisor, proxy and Litestream."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from durafold import Refused
from tests.end_to_end.project import alive, freeze, kill, kill_all_in, running_in
from tests.end_to_end.test_release_tasks import reboot
from tests.supervisor.instance.site import (
    Site,
    contents,
    in_order,
    replica_in,
    require_litestream,
    until,
)


def waiting(site):
    return site.client.status()["proxy"]["waiting"]


def in_a_spec(site, text):
    for path in (site.data / "specs").glob("*.json"):
        with contextlib.suppress(FileNotFoundError):
            if text in path.read_text():
                return True
    return False


def test_the_first_request_restores_checks_starts_and_is_then_forwarded(site, store):
    host = site.add(replica=store)
    assert (host.row()["state"], host.steps()) == ("asleep", [])
    parked = host.parked_with("one", "two")
    assert (parked["state"], parked["local_copy"], parked["pid"]) == ("asleep", False, None)
    assert not list(host.home.glob("*db.sqlite*")) and not host.litestream()
    assert replica_in(store, host.name).list().reach >= parked["txid"] > 1
    assert host.get(host=f"{host.name.upper()}:80") == ["one", "two"]
    assert in_order(
        host.story(),
        *("FreshBootChosen", "InstanceParked", "RestoreBegun", "litestream ProcessExited"),
        *("DatabaseReady", "litestream ProcessStarted", "instance ProcessStarted"),
        *("instance ProcessReady", "InstanceAwake"),
    )


def test_the_first_label_of_a_host_gets_the_whole_name_suggested(site):
    host = site.add(replica=None)
    with pytest.raises(Refused, match=f"Did you mean '{host.name}'"):
        site.client.ask("instance.wake", host=host.name.split(".")[0])


def test_concurrent_requests_share_one_wake(site):
    host = site.add(replica=None)
    with ThreadPoolExecutor(20) as pool:
        with host.held_at("start"):
            writes = [pool.submit(host.write, str(number)) for number in range(20)]
            until(lambda: waiting(site) == 20, "the requests to be held")
            assert host.row()["state"] == "waking"
        [it.result() for it in writes]
    assert sorted(map(int, host.get())) == list(range(20))
    assert (host.steps(), host.story().count("WakeBegun")) == (["start"], 1)


def test_an_idle_instance_is_stopped_replicated_confirmed_and_only_then_removed(site):
    host = site.add(idle_timeout="100ms", env={"LAST_WORDS": "goodbye"})
    host.write("hello")
    host.row(state="asleep")
    story = host.story()
    assert in_order(
        story[story.index("InstanceAwake") :],
        *("ParkBegun", "instance GenerationEnded", "TransactionReplicated"),
        *("litestream SignalSent", "litestream GenerationEnded", "LocalCopyRemoved"),
    )
    assert not host.database.exists()
    until(lambda: not in_a_spec(site, str(host.home)), "its specs to go, which would pile up")
    assert host.get()[:2] == ["hello", "goodbye"], "what it wrote as it stopped is there too"


def test_an_instance_is_not_idle_while_a_request_is_open_and_parking_lets_that_end(site):
    host, clock = site.add(replica=None), site.add(replica=None, idle_timeout="200ms")
    with ThreadPoolExecutor() as pool:
        with host.held_at("request"):
            slow = pool.submit(host.get, "/slow")
            host.steps(2)
            host.change(idle_timeout="10ms")
            clock.get()
            clock.row(state="asleep")
            assert host.row()["state"] == "awake"
            parking = pool.submit(host.ask, "park")
            host.row(step="draining")
        assert (slow.result(), parking.result()["state"]) == ([], "asleep")


def test_a_request_during_parking_waits_and_wakes_it_again(site):
    host = site.add(env={"LAST_WORDS": "goodbye"})
    host.write("hello")
    with ThreadPoolExecutor() as pool:
        with host.held_at("stop"):
            parking = pool.submit(host.ask, "park")
            host.steps(2)
            reading = pool.submit(host.get)
            until(lambda: host.story().count("WakeRequested") == 2, "the request to be held")
            assert host.row()["state"] == "parking" and not reading.done()
        assert reading.result() == ["hello", "goodbye"]
        parking.result()
    assert host.steps() == ["start", "stop", "start"]
    assert "LocalCopyRemoved" not in host.story(), "it would only have to be restored"


def test_a_park_during_a_wake_is_not_undone_by_the_request_that_waits(site):
    host = site.add()
    label = site.store / host.staging / "move.json"
    label.parent.mkdir(parents=True)
    os.mkfifo(label)  # The survey reads it, and so lasts until it is closed.
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(host.get)
        with label.open("w"):
            label.unlink()
            parking = pool.submit(host.ask, "park")
            until(lambda: host.story().count("WakeRequested") == 2, "the request to ask again")
        assert reading.result() == []
        story = host.story()
        host.ask("park")
        parking.result()
    assert in_order(story, "ParkBegun", "InstanceParked", "InstanceAwake")


def test_the_secret_of_an_instance_that_leaves_the_config_awake_leaves_the_disk(site):
    host = site.add(replica=None, env={"TOKEN": "a-parting-secret"})
    with ThreadPoolExecutor() as pool, host.held_at("request"):
        pool.submit(host.get, "/slow")
        host.steps(2)
        del site.instances[host.name]
        site.reapply()
        assert in_a_spec(site, "a-parting-secret")
    until(lambda: not in_a_spec(site, "a-parting-secret"), "the secret to go")


def test_without_a_replica_the_database_stays_local_and_litestream_is_not_run(site):
    host = site.add(replica=None)
    assert host.parked_with("one")["local_copy"]
    assert host.local_notes() == host.get() == ["one"]
    assert not any(it.startswith("litestream") for it in host.story())


def test_litestream_is_brought_back_and_what_was_written_without_it_is_replicated(site):
    host = site.add()
    host.write("one")
    (pid,) = host.litestream()
    kill(pid)
    host.write("two")
    (pid,) = until(host.litestream, "another Litestream")
    freeze(site.owner)  # So that none comes back before the app has checkpointed the next write.
    try:
        kill(pid)
        host.write("three")
    finally:
        os.kill(site.owner, signal.SIGCONT)
    assert not host.ask("park")["local_copy"]
    assert host.get() == ["one", "two", "three"]


@pytest.mark.thorough
def test_an_app_that_dies_is_parked_with_its_writes_and_the_next_request_wakes_it(site):
    host = site.add()
    host.write("one")
    kill(host.row()["pid"])
    row = host.row(state="asleep", local_copy=False)
    assert (row["error_code"], row["error"]) == ("app_ended", "the app ended with SIGKILL")
    assert host.get() == ["one"] and host.row()["error"] is None


def test_an_app_that_never_gets_ready_fails_those_who_wait_and_tells_them_nothing(site):
    host = site.add(command="exit 3", replica=None)
    status, body = host.request()
    assert (status, body.strip()) == (503, f"{host.name} could not be started".encode())
    refusal = host.refusal("wake")
    assert refusal.code == "not_ready" and "ended with exit code 3" in str(refusal)
    host.change(command="sleep 600", ready={"timeout": "50ms"})
    assert "did not get ready" in str(host.refusal("wake"))


@pytest.mark.thorough
def test_an_awake_instance_outlasts_the_owner_and_the_guardian(site):
    host = site.add()
    host.write("one")
    pids = [host.row()["pid"], *host.litestream()]
    kill(site.owner)
    host.write("two")
    assert host.row()["pid"] == pids[0] and all(map(alive, pids))
    kill(until(lambda: site.guardian))
    host.ask("park")
    assert host.get() == ["one", "two"]


@pytest.mark.thorough
def test_a_changed_command_restarts_only_that_instance_and_a_removed_one_is_parked(site):
    changed, spared = site.add(env={"A": "1"}), site.add(replica=None)
    changed.write("one")
    pid = spared.ask("wake")["pid"]
    spared.change(idle_timeout="1h")
    changed.change(env={"B": "2"})
    assert {"A", "B"} & changed.get("/env").keys() == {"B"}
    assert spared.row()["pid"] == pid
    table = site.instances.pop(changed.name)
    site.reapply()
    until(lambda: not changed.database.exists(), "the local copy to go")
    assert changed.request()[0] == 404
    assert site.add(changed.name, **table).get() == ["one"]


@pytest.mark.thorough
def test_a_replica_that_is_added_or_changed_gets_the_local_copy(site, tmp_path):
    host = site.add(replica=None)
    host.parked_with("one")
    host.change(replica=str(tmp_path / "first"))
    host.row(state="asleep", local_copy=False)
    host.write("two")
    host.change(replica=str(tmp_path / "second"))
    host.parked_with("three")
    assert contents(tmp_path / "second", host.name) and not host.database.exists()
    assert host.get() == ["one", "two", "three"]


@pytest.mark.thorough
def test_down_parks_every_instance_and_names_one_that_it_could_not_replicate(site, tmp_path):
    host, unlucky = site.add(env={"LAST_WORDS": "goodbye"}), site.add(replica=str(tmp_path / "it"))
    host.write("hello")
    unlucky.write("hello")
    (tmp_path / "it").rename(tmp_path / "away")
    (tmp_path / "it").touch()
    assert f"last writes of {unlucky.name}" in site.run("down", status=1).stderr
    until(lambda: not running_in(site.folder), "nothing to be left")
    assert not host.database.exists() and unlucky.local_notes() == ["hello"]
    assert site.run("instance", "list").stdout.count(" asleep ") == 2
    (tmp_path / "it").unlink()
    (tmp_path / "away").rename(tmp_path / "it")
    site.start()
    assert host.row()["state"] == "asleep" and unlucky.row(local_copy=False)
    assert (host.get(), unlucky.get()) == (["hello", "goodbye"], ["hello"])


@pytest.mark.thorough
@pytest.mark.parametrize("replicated", [pytest.param(False, marks=pytest.mark.soak), True])
def test_a_wake_that_a_reboot_cuts_short_is_begun_again(tmp_path, replicated):
    require_litestream()
    try:
        site = Site(tmp_path)
        host = site.add(replica=str(site.store) if replicated else None)
        host.parked_with("one")
        steps = len(host.steps())
        with ThreadPoolExecutor() as pool, host.held_at("start"):
            pool.submit(host.request)
            host.steps(steps + 1)
            freeze(site.owner, site.guardian)  # Or they might see the app die first.
            reboot(site)
        site.start()
        host.row(state="awake")
        assert host.get() == ["one"]
        assert "WakeFailed" not in (story := host.story())
        assert story.count("DatabaseReady") == 3, "it is checked before the app runs again"
        site.run("down")
    finally:
        kill_all_in(tmp_path)
