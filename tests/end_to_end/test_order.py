"""`after`, tasks, replicas and ports."""

import json
import socket

from durafold_projections.status.text import status_lines
from tests.end_to_end.project import SLEEP, alive, await_file, kill, program

LISTENING = {"ready": {"tcp": True}}


def order_of(project, kind, *keys):
    return [it.key for it in project.history(*keys) if it.type == kind]


def pids(rows):
    return {name: row["pid"] for name, row in rows.items()}


def test_after_starts_on_readiness_or_success_and_stops_in_reverse_across_kills(project):
    rows = project.apply(
        web={"command": SLEEP, "after": ["migrate"], "stop": {"drain": await_file("drained")}},
        migrate={"command": await_file("migrated"), "task": True, "after": ["db"]},
        db={"command": SLEEP, "replicas": 2, "ready": {"command": "test -e db$DURAFOLD_REPLICA"}},
    )
    assert (rows["web"]["state"], rows["web"]["waiting_for"]) == ("starting", ["migrate"])
    project.cue("db0")
    project.row("db#0", state="running")
    assert project.row("migrate")["generation"] == 0
    kill(project.owner)
    project.cue("db1")
    assert not project.row("migrate", state="running")["ready"]
    assert "a task, ready once it exits" in "".join(status_lines(project.client.status(), False))
    assert project.row("web")["generation"] == 0
    project.cue("migrated")
    project.row("web", state="running")
    down = project.begin("down")
    project.row("web", stop_step="drain")
    kill(project.owner)
    assert alive(project.row("db#0", stop_step="dependents")["pid"])
    project.cue("drained")
    assert down.communicate()[0] == "durafold is down\n"
    steps = [(it.key, it.type) for it in project.history("web", "db#0", "db#1")]
    signalled = min(steps.index((key, "SignalSent")) for key in ("db#0", "db#1"))
    assert steps.index(("web", "GenerationEnded")) < signalled
    project.assert_nothing_runs()


def test_a_failed_task_holds_up_only_those_after_it_until_up_runs_it_again(shared):
    shared.apply(
        setup={"command": "test -e fixed", "restart": "never"},
        app={"command": SLEEP, "after": ["setup"]},
        apart={"command": SLEEP},
    )
    shared.row("setup", state="exited", exit_code=1)
    refusal = shared.refusal("start", name="app")
    assert refusal.code == "start_deferred" and "after setup, which is exited" in str(refusal)
    assert "setup: exited, exit code 1" in shared.run("wait", "app", status=1).stderr
    assert shared.row("apart")["state"] == "running"
    shared.cue("fixed")
    shared.apply()
    shared.row("app", state="running", generation=1)
    assert shared.apply()["setup"]["generation"] == 2


def test_a_crash_or_a_stop_leaves_dependents_alone_and_their_restart_waits(shared):
    rows = shared.apply(store={"command": SLEEP}, front={"command": SLEEP, "after": ["store"]})
    kill(rows["store"]["pid"])
    shared.row("store", state="running", generation=2)
    shared.client.ask("stop", name="store")
    assert shared.row("front") == rows["front"]
    kill(rows["front"]["pid"])
    assert shared.row("front", waiting_for=["store"])["generation"] == 1
    shared.client.ask("start", name="store")
    shared.row("front", state="running", generation=2)


def test_a_change_restarts_only_what_changed_and_in_order(shared):
    def apply(version, **rules):
        env = {"VERSION": version}
        return shared.apply(
            lower={"command": SLEEP, "env": env, **rules},
            upper={"command": SLEEP, "env": env, "after": ["lower"], **rules},
            same={"command": SLEEP, "after": ["lower"], **rules},
        )

    first = apply("1")
    rules = {"live": {"command": "true"}, "memory": "1GiB", "stop": {"quiet": "true"}}
    assert pids(apply("1", **rules)) == pids(first)
    assert apply("2", **rules)["same"]["pid"] == first["same"]["pid"]
    shared.row("upper", state="running", generation=2)
    assert order_of(shared, "GenerationEnded", "lower", "upper") == ["upper", "lower"]
    assert order_of(shared, "SpawnBegun", "lower", "upper") == ["lower", "upper"] * 2


def test_scale_leaves_running_replicas_alone_and_holds_until_the_config_changes(shared):
    def scale(count):
        rows = shared.client.ask("scale", name="worker", replicas=count)["processes"]
        return {row["name"]: row["pid"] for row in rows}

    two = pids(shared.apply(worker={"command": SLEEP, "replicas": 2}))
    assert list(two) == ["worker#0", "worker#1"]
    assert "worker#3: running" in shared.run("scale", "worker", "4").stdout
    four = pids(shared.rows())
    assert four.items() > two.items() and len(set(four.values())) == 4
    assert [shared.environment(name)["DURAFOLD_REPLICA"] for name in four] == list("0123")
    assert pids(shared.apply()) == four
    assert scale(1) == {"worker#0": two["worker#0"]}
    assert [alive(pid) for pid in four.values()] == [True, False, False, False]
    assert scale(0) == pids(shared.apply()) == {"worker#0": None}
    assert all(scale(2).values())
    again = pids(shared.rows())
    three = pids(shared.apply(worker={"command": SLEEP, "replicas": 3}))
    assert len(three) == 3 and three.items() > again.items()
    assert shared.refusal("scale", name="worker#0", replicas=1).code == "unknown_process"
    assert shared.refusal("scale", name="worker", replicas=2001).code == "bad_request"


def test_a_process_without_replicas_is_scaled_in_place_and_named_one_by_one_or_whole(shared):
    pid = shared.apply(lone={"command": SLEEP})["lone"]["pid"]
    shared.client.ask("scale", name="lone", replicas=2)
    assert shared.row("lone#0")["pid"] == pid
    assert shared.client.ask("restart", name="lone#0")["generation"] == 2
    assert shared.environment("lone#0")["DURAFOLD_REPLICA"] == "0"
    rows = json.loads(shared.run("stop", "lone", "--json").stdout)["processes"]
    assert [(it["name"], it["state"], it["generation"]) for it in rows] == [
        ("lone#0", "stopped", 2),
        ("lone#1", "stopped", 1),
    ]


def test_ports_are_distinct_kept_across_restarts_and_told_to_those_who_come_after(shared):
    rows = shared.apply(
        many={"command": SLEEP, "replicas": 4, "port": "auto"},
        cache={"command": program("server", "cache", "${PORT}"), "port": "auto", **LISTENING},
        client={"command": SLEEP, "after": ["cache"], "env": {"URL": "x:${DURAFOLD_PORT_CACHE}"}},
    )
    port = rows["cache"]["port"]
    assert len({row["port"] for row in rows.values()} - {None}) == 5
    assert shared.environment("many#2")["PORT"] == str(rows["many#2"]["port"])
    told = shared.environment("client")
    assert (told["URL"], told["DURAFOLD_PORT_CACHE"]) == (f"x:{port}", str(port))
    assert shared.client.ask("restart", name="cache")["port"] == port
    shared.client.ask("stop", name="cache")
    with socket.create_server(("127.0.0.1", port)):
        assert shared.client.ask("start", name="cache")["port"] not in (port, None)


def test_a_range_passes_over_a_stranger_and_a_fixed_port_and_says_when_it_is_used_up(shared):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        taken = stranger.getsockname()[1]
        rows = shared.apply(
            ranged={"command": SLEEP, "port": f"{taken - 2}-{taken}", "restart": "never"},
            fixed={"command": SLEEP, "port": taken - 2, "replicas": 2},
        )
        assert [rows[f"fixed#{number}"]["port"] for number in (0, 1)] == [taken - 2, taken - 1]
        assert shared.row("ranged", state="failed")["error_code"] == "no_free_port"
        refusal = shared.refusal("start", name="ranged")
        assert f"ports {taken - 2}-{taken} are taken" in str(refusal)
        assert shared.refusal("scale", name="ranged", replicas=4).code == "no_free_port"


def test_a_renamed_process_gets_its_fixed_port_once_the_old_one_is_gone(shared):
    table = {"command": SLEEP, "port": 9, "restart": "never"}
    shared.apply(old_name={**table, "stop": {"drain": "sleep 0.2"}})
    shared.apply(new_name=table)
    shared.row("new_name", state="running", port=9)
    steps = [(it.key, it.type) for it in shared.history("old_name", "new_name")]
    assert steps.index(("old_name", "GenerationEnded")) < steps.index(("new_name", "PortAssigned"))


def test_scale_refuses_a_replica_whose_fixed_port_is_anothers(shared):
    rows = shared.apply(low={"command": SLEEP, "port": 9}, high={"command": SLEEP, "port": 11})
    assert "needs port 11, which high has" in str(shared.refusal("scale", name="low", replicas=3))
    assert shared.rows() == rows
    assert shared.client.ask("scale", name="low", replicas=2)["processes"][1]["port"] == 10


def test_a_stopped_process_stays_stopped_when_the_config_adds_replicas(shared):
    table = {"command": "touch ran$DURAFOLD_REPLICA; exec sleep 600"}
    shared.apply(resting={**table, "replicas": 1})
    shared.client.ask("stop", name="resting")
    shared.apply(resting={**table, "replicas": 2})
    shared.row("resting#1", state="stopped")
    assert not (shared.folder / "ran1").exists()
    assert all(row["pid"] for row in shared.client.ask("start", name="resting")["processes"])
