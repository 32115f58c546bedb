import json
import os
import signal
import sys
import time

from tests.end_to_end.project import SLEEP, alive, await_file, freeze, kill, program, until

HANG = "echo $$ >> hung; exec sleep 600"
OFTEN = {"interval": "20ms"}


def server(name, **more):
    return {"command": program("server", name), "port": "auto", **more}


def test_a_process_is_starting_until_its_http_tcp_or_command_probe_passes(shared):
    shared.cue("by_http.sick")
    late = f"{await_file('go')}; exec {' '.join(program('server', 'by_tcp'))}"
    rows = shared.apply(
        by_http=server("by_http", ready={"http": "/health?key=s3cret"}),
        by_tcp={"command": late, "port": "auto", "ready": {"tcp": True}},
        by_command={
            "command": SLEEP,
            "env": {"FILE": "go"},
            "ready": {"command": 'echo $DURAFOLD_PID >> probed; test -e "$FILE" # s3cret'},
        },
    )
    assert shared.lines("by_http.asked", 2)[0] == "GET /health?key=s3cret HTTP/1.1"
    assert shared.numbers("probed", 2)[0] == rows["by_command"]["pid"]
    assert {(it["state"], it["ready"]) for it in shared.rows().values()} == {("starting", False)}
    shared.row("by_http", probe_error="HTTP 503")
    shared.row("by_tcp", probe_error="connection refused")
    shared.cue("go")
    (shared.folder / "by_http.sick").unlink()
    waited = json.loads(shared.run("wait", "--json").stdout)["processes"]
    assert [(it["state"], it["generation"]) for it in waited] == [("running", 1)] * 3
    assert not any(b"s3cret" in file.read_bytes() for file in (shared.data / "log").iterdir())


def test_a_process_that_never_gets_ready_is_stopped_and_start_says_why(shared):
    ready = {"command": "exit 3", "timeout": "2s"}
    shared.apply(
        unready={"command": SLEEP, "restart": "never", "ready": ready},
        unbound={"command": "exit 9", "restart": "never", "port": "auto", "ready": {"tcp": True}},
    )
    refusal = shared.refusal("restart", name="unready")
    row = shared.row("unready", state="failed")
    assert (refusal.code, row["unhealthy"]["reason"], row["pid"]) == (
        "not_ready",
        "not_ready",
        None,
    )
    assert row["unhealthy"]["detail"] in ("exit code 3", "no check came to an end")
    assert str(refusal) == f"unready did not get ready: {row['unhealthy']['detail']}"
    assert "it ended with exit code 9" in str(shared.refusal("start", name="unbound"))
    assert "unready: failed, never got ready" in shared.run("wait", "unready", status=1).stderr


def test_healthy_probes_add_no_events(shared):
    patient = {**OFTEN, "timeout": "1m"}
    shared.apply(
        well=server("well", ready={"tcp": True}, live={"http": "/", **patient}, memory="1GiB"),
        fine={"command": SLEEP, "live": {"command": "echo >> checks", **patient}},
    )
    shared.row("well", state="running")
    before = shared.history("well", "fine")
    for file in ("well.asked", "checks"):
        shared.lines(file, len(shared.lines(file)) + 4)
    assert shared.history("well", "fine") == before


def test_a_process_that_fails_its_liveness_probe_often_enough_is_restarted(shared):
    live = {"http": "/", "failures": 3, "timeout": "1m", **OFTEN}
    shared.cue("ill.sick")
    slow = {"delay": "1h"}
    shared.apply(
        ill=server("ill", ready={"tcp": True}, live=live, restart="on-failure", backoff=slow)
    )
    row = shared.row("ill", state="backoff")
    assert row["unhealthy"] == {"reason": "not_live", "detail": "HTTP 503"}
    assert shared.lines("ill.asked").count("GET / HTTP/1.1") == 3
    (shared.folder / "ill.sick").unlink()
    row = shared.client.ask("start", name="ill")
    assert (row["state"], row["generation"], row["unhealthy"]) == ("running", 2, None)


def test_failures_that_are_not_in_a_row_restart_nothing(shared):
    every_other = "echo >> checks; test $(($(wc -l < checks) % 2)) = 0"
    live = {"command": every_other, "failures": 2, "timeout": "1m", **OFTEN}
    shared.apply(wobbly={"command": SLEEP, "live": live})
    shared.lines("checks", 6)
    assert shared.row("wobbly")["generation"] == 1


def test_a_check_that_cannot_be_made_is_not_held_against_the_process(shared):
    live = {"command": "echo >> checks", "failures": 1, "timeout": "1m", **OFTEN}
    # With a broken env file a check borrows the process's own variables, and this one has none.
    innocent = {"command": "exec env -i sleep 600", "env_file": "e", "live": live}
    pid = shared.apply(innocent=innocent)["innocent"]["pid"]
    (shared.folder / "e").write_text("HALF='typed")
    assert "env file" in until(lambda: shared.row("innocent")["probe_error"])
    (shared.folder / "e").unlink()
    assert shared.row("innocent", probe_error=None)["pid"] == pid


def test_a_probe_that_hangs_is_cut_short_and_holds_up_no_other_process(shared):
    once = {"failures": 1, "timeout": "300ms", **OFTEN}
    shared.cue("mute.stuck")
    shared.apply(
        mute=server("mute", ready={"tcp": True}, live={"http": "/", **once}, restart="never"),
        hung={"command": SLEEP, "live": {"command": "sleep 600", **once}, "restart": "never"},
        endless={"command": SLEEP, "ready": {"command": HANG, "check_timeout": "1h"}},
        bystander={"command": SLEEP},
    )
    [probe] = shared.numbers("hung", 1)
    assert shared.row("mute", state="failed")["unhealthy"]["detail"] == "no answer within 0.3 s"
    assert shared.row("hung", state="failed")["unhealthy"]["detail"] == "no result within 0.3 s"
    assert shared.client.ask("restart", name="bystander")["generation"] == 2
    assert alive(probe)
    shared.client.ask("stop", name="endless")
    assert not alive(probe)


def test_the_next_owner_ends_the_probe_that_its_predecessor_left_and_probes_on(shared):
    ready = {"command": f"test -e go || {{ {HANG}; }}", "check_timeout": "1h"}
    pid = shared.apply(patient={"command": SLEEP, "ready": ready})["patient"]["pid"]
    [probe] = shared.numbers("hung", 1)
    shared.cue("go")
    kill(shared.owner)
    assert shared.row("patient", state="running")["pid"] == pid
    assert not alive(probe)


def test_a_tree_above_its_memory_limit_is_restarted_gracefully(shared):
    grow = "import time; ballast = b'x' * (64 << 20); time.sleep(600)"
    script = f"""
        trap 'echo signalled >> steps; exit 0' TERM
        [ -e steps ] || {sys.executable} -I -S -c "{grow}" &
        sleep 600 & wait
    """
    stop = {"drain": "echo drained >> steps"}
    shared.apply(hog={"command": script, "memory": "48MiB", "restart": "on-failure", "stop": stop})
    shared.row("hog", state="running", generation=2)
    assert shared.lines("steps") == ["drained", "signalled"]
    assert until(lambda: [it for it in shared.history("hog") if it.type == "ProcessUnhealthy"])


def test_a_probe_whose_result_died_with_the_guardian_is_not_held_against_the_process(project):
    live = {"command": f"echo $$ >> checks; {await_file('cue')}", "timeout": "1m", "failures": 1}
    pid = project.apply(sound={"command": SLEEP, "live": {**live, **OFTEN}})["sound"]["pid"]
    (check,) = project.numbers("checks", 1)
    freeze(owner := project.owner)
    kill(project.guardian)
    project.cue()
    until(lambda: not alive(check), "the check to pass")
    # Its status is gone once it is reaped, which not every container's init does.
    deadline = time.monotonic() + 3
    until(lambda: not os.path.exists(f"/proc/{check}") or time.monotonic() > deadline)
    os.kill(owner, signal.SIGCONT)
    project.lines("checks", 2)
    assert (project.row("sound")["pid"], project.row("sound")["generation"]) == (pid, 1)
