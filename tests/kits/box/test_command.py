"""`durafold box`, as real processes, some of them killed."""

import contextlib
import json
import os
import pty
import signal

import pytest

from durafold.box import MACHINES, Boat
from durafold_projections.cli.demo import boxes as scene
from durafold_projections.cli.demo.stage import Stage
from durafold_projections.terminal import terminal_output
from tests.kits.box.site import BODY, KEY, OTHER_KEY

pytestmark = pytest.mark.thorough

A_DAY_LATER = """
import time
now, now_ns = time.time, time.time_ns
time.time, time.time_ns = lambda: now() + 86400, lambda: now_ns() + 86400 * 10**9
"""
NO_KEY = {"BOAT_API_KEY": ""}
WITHOUT_TRIO = "import sys; sys.modules['trio'] = sys.modules['httpx'] = None\n"


def kill_at(site, route, *arguments):
    """SIGKILL the command once its request has been carried out, before it hears so."""
    site.sim.fail(route, "hold_reply")
    count = len(site.sim.calls(route)) + 1
    with site.start(*arguments) as process:
        site.sim.wait_for(route, count)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    site.sim.heal()


def test_a_box_goes_through_every_verb(site, sim):
    ready = site.json("ensure", "ada", "--ttl", "never", "--size", "small", "--prefix", "ci")
    box_id = ready["box_id"]
    assert ready["created"] and box_id in ready["desktop_url"]
    assert json.loads(sim.calls("create")[0].body) == {
        "ttlSeconds": None,
        "noEnv": True,
        "visibility": "private",
        "type": "small",
    }
    assert sim.boxes()[box_id].name.startswith("ci-")
    assert site.run("stop", "ada").stdout == f"ada: {box_id} is stopped\n"
    assert site.run("exec", "ada", "--", "echo", "a  b", "-n").stdout == "a  b -n\n"
    assert "not deleted" in site.run("forget", "ada", env=NO_KEY).stdout
    assert site.json("adopt", "bob", box_id)["superseded"] is None
    [row] = site.json("list", prelude=WITHOUT_TRIO, env=NO_KEY)["boxes"]
    assert (row["owner"], row["box_id"], row["resolved"]) == ("bob", box_id, True)
    assert site.json("delete", "bob")["box_id"] == box_id and not sim.boxes()


def test_times_are_seconds_or_durations_as_in_the_config(site, sim):
    box_id = site.json("ensure", "ada", "--ttl", "1h30m", "--timeout", "80")["box_id"]
    site.run("exec", "ada", "--timeout", "2m", "sleep 119")
    assert sim.boxes()[box_id].ttl == 5400


def test_sigkill_at_each_step_of_one_create_ends_with_one_box(site, sim):
    for route in ("list", "create", "create", "rename", "get", "desktop"):
        kill_at(site, route, "ensure", "ada")
    assert [site.json("ensure", "ada")["box_id"]] == list(sim.boxes())
    assert len(site.keys()) == 3 and len(set(site.keys())) == 1
    assert {call.body for call in sim.calls("create")} == {BODY}


def test_delete_after_sigkill_at_any_step_of_a_create_leaves_no_box(site, sim):
    for route in ("list", "create"):
        kill_at(site, route, "ensure", "ada")
        sim.fail("create", "lose_reply", 2)  # The create is still unresolved when `delete` looks.
        site.run("delete", "ada", "--timeout", "1m")
        assert not sim.boxes()
        sim.heal()


def test_a_box_recovered_after_sigkill_keeps_its_key_through_a_429_and_is_never_deleted(site, sim):
    kill_at(site, "create", "ensure", "ada")
    sim.fail("create", "limit_reached", None)
    assert "Too many sandboxes" in site.run("ensure", "ada", status=1).stderr
    sim.heal()
    sim.fail("desktop", "billing_required")
    site.run("ensure", "ada", status=1)
    assert len(set(site.keys())) == len(sim.boxes()) == 1 and not sim.calls("delete")


def test_a_waiting_process_takes_over_the_create_of_one_that_is_killed(site, sim):
    sim.fail("create", "hold_reply")
    with site.start("ensure", "ada") as first:
        sim.wait_for("create")
        with site.open(serve=False) as watcher, site.start("ensure", "ada", "--json") as second:
            watcher.engine.wait(MACHINES[0], "ada", lambda it: not it.creator, timeout=60)
            assert len(site.keys()) == 1
            first.kill()
            assert [json.loads(second.communicate(timeout=60)[0])["box_id"]] == list(sim.boxes())
    assert len(site.keys()) == 2 and len(set(site.keys())) == 1


def test_processes_that_start_together_on_an_empty_folder_share_one_box(site, sim):
    with contextlib.ExitStack() as stack:
        racers = [stack.enter_context(site.start("ensure", "ada", "--json")) for _ in range(3)]
        given = {json.loads(it.communicate(timeout=60)[0])["box_id"] for it in racers}
    assert given == set(sim.boxes()) and len(set(site.keys())) == 1


def test_sigkill_in_a_deletion_or_a_command_loses_no_deletion_and_repeats_no_command(site, sim):
    with site.open() as boxes:
        boxes.ensure("ada")
    kill_at(site, "exec", "exec", "ada", "echo once")
    kill_at(site, "delete", "delete", "ada")
    with site.open(serve=False) as boxes:
        assert [it.state for it in boxes.records()] == ["deleting"]
    with site.open() as boxes:
        boxes.engine.wait(MACHINES[0], "ada", lambda it: it.phase == "absent", timeout=30)
    assert len(sim.calls("exec")) == len(sim.calls("delete")) == 1


def test_an_operator_resolves_a_create_that_is_too_old_or_another_accounts(site, sim):
    kill_at(site, "create", "ensure", "ada")
    [box_id] = sim.boxes()
    other = site.run("ensure", "ada", status=1, env={"BOAT_API_KEY": OTHER_KEY})
    old = site.run("ensure", "ada", status=1, prelude=A_DAY_LATER)
    assert "another API key" in other.stderr and "older than" in old.stderr
    assert box_id in site.run("resolve", "ada").stdout
    assert site.json("resolve", "ada", "--adopt", box_id)["resolved"]
    assert len(site.keys()) == 1


def test_abandoning_needs_no_api_key_and_sends_nothing_even_though_the_create_is_pending(site, sim):
    kill_at(site, "create", "ensure", "ada")
    assert "not deleted" in site.run("resolve", "ada", "--abandon", env=NO_KEY).stdout
    assert site.json("list") == {"boxes": []} and len(site.keys()) == 1


def test_exec_fails_for_a_failed_command_and_says_unknown_for_a_lost_one(site, sim):
    with site.open() as boxes:
        boxes.ensure("ada")
    assert "exited with 3" in site.run("exec", "ada", "exit 3", status=1).stderr
    sim.fail("exec", "lose_reply")
    assert site.json("exec", "ada", "true", status=1)["outcome"] == "unknown"
    assert len(sim.calls("exec")) == 2


def test_no_owner_message_or_output_can_drive_a_terminal(site, sim):
    owner, escape = "a\x1b[2J\nb", "\x1b]0;title\x07\u202e"
    with site.open() as boxes:
        boxes.ensure(owner)
    sim.fail("get", "unauthorized", message=escape)
    shown = site.run("ensure", owner, status=1).stderr + site.run("list").stdout
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as reading, open(terminal, "wb") as writing:
        site.run("exec", owner, f"echo '{escape}'", stdout=writing)
        shown += reading.read(4096).decode().replace("\r", "")
    assert shown.count("title") == 3 and shown.replace("\n", "").isprintable()
    assert terminal_output("a\tb\r\nc\rd\n") == "a\tb\nc\\rd\n"


@pytest.mark.parametrize(
    ("status", "cause", "arguments", "env"),
    [
        (2, "BOAT_API_KEY", ["ensure", "ada"], {"BOAT_API_KEY": ""}),
        (2, "TTL", ["ensure", "ada", "--ttl", "0"], {}),
        (2, "such as", ["ensure", "ada", "--ttl", "soon"], {}),
        (2, "not both", ["resolve", "ada", "--adopt", "bx_1", "--abandon"], {}),
        (2, "no fault", ["simulate", "--fault", "create:melt"], {}),
        (1, "no durafold log", ["delete", "ada"], {}),
    ],
)
def test_a_mistake_is_named_and_creates_nothing(site, sim, status, cause, arguments, env):
    assert cause in site.run(*arguments, status=status, env=env).stderr
    assert not site.data.exists() and not sim.calls()


async def test_simulate_serves_with_its_faults_until_it_is_told_to_end(site):
    with site.start("simulate", "--json", "--fault", "list:omit:always") as process:
        boat = Boat(KEY, json.loads(process.stdout.readline())["base_url"])
        box_id = await boat.create("k", boat.body(60))
        assert (await boat.look(box_id)).phase == "ready" and not await boat.search("")
        os.kill(process.pid, signal.SIGTERM)
        assert process.wait(30) == 0


def test_the_demos_scene_ends_with_one_box_on_its_own_simulator(tmp_path, capsys):
    with Stage(tmp_path / "scene") as stage:
        scene.play(stage)
    assert "ok  there is one box" in capsys.readouterr().out
    assert os.environ["BOAT_BASE_URL"] == ""
