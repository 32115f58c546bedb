"""Who gets the stop signal, when, and how often."""

import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.end_to_end.project import PATIENCE, alive, freeze, kill, program, until

# Each is a line for a shell, in which {w} is a program that counts its signals.
AT_ONCE = {
    "list": "{w}; echo next >> {name}.next",
    "trap": "trap 'echo trap >> {name}.trap' {signal}; {w}; :",
    "exit_trap": "trap ': ' EXIT; {w}; :",
    "nested": "trap : {signal}; sh -c 'trap : {signal}; {w}; :'; :",
    "substitution": "trap : {signal}; x=$({w}); :",
    "forwards": "trap 'kill -{signal} $!' {signal}; {w} & wait; wait",
    "forwards_to_node": "trap 'kill -{signal} $!' {signal}; {w} resets & wait; wait",
    "forwards_and_loops": (
        "{w} resets & p=$!; trap 'kill -{signal} $p' {signal}; until [ -e cue ]; do sleep 0.1; done"
    ),
    "forwards_and_exits": "trap 'kill -{signal} $!; exit' {signal}; {w} & wait",
    "daemon": "(setsid {w} &); exec sleep 600",
}
# It passes the signal to its child alone, and waits for it, as npm does.
FORWARDER = """
import signal, subprocess, sys
child = subprocess.Popen(sys.argv[1:])
for number in (signal.SIGTERM, signal.SIGINT):
    signal.signal(number, lambda number, _: child.send_signal(number))
child.wait()
"""


def witness(name, *more):
    return shlex.join(program("witness", name, *more))


def script(name, line, shell="sh", signal="TERM", **stop):
    line = line.format(w=witness(name), name=name, signal=signal)
    return {"command": [shell, "-c", line], "stop": {"signal": signal, "timeout": "1h", **stop}}


def behind_forwarder(table):
    return {**table, "command": [sys.executable, "-I", "-S", "-c", FORWARDER, *table["command"]]}


class Stop:
    """Starts processes, and stops them all. Leaving the block lets them end."""

    def __init__(self, project, tables):
        self.project, self.names, self.pool = project, list(tables), ThreadPoolExecutor(len(tables))
        project.apply(**tables)
        self.pids = {name: project.numbers(f"{name}.pid", 1)[0] for name in tables}

    def __enter__(self):
        ask = self.project.client.ask
        self.stops = {name: self.pool.submit(ask, "stop", name=name) for name in self.names}
        return self

    def __exit__(self, failed, *_):
        self.project.cue()
        self.pool.shutdown()
        assert failed or {it.result()["state"] for it in self.stops.values()} == {"stopped"}

    def signals(self, at_least=0):
        return {name: self.project.lines(f"{name}.signals", at_least) for name in self.names}


@pytest.mark.parametrize(
    ("shell", "signal"),
    [
        ("sh", "TERM"),
        pytest.param("sh", "INT", marks=pytest.mark.thorough),
        pytest.param("bash", "TERM", marks=pytest.mark.thorough),
        pytest.param("bash", "INT", marks=pytest.mark.thorough),
    ],
)
def test_a_program_behind_a_script_gets_the_signal_once(shared, shell, signal):
    tables = {
        (name := f"{case}_{shell}_{signal}"): script(name, line, shell, signal)
        for case, line in AT_ONCE.items()
    }
    # Its stop ends with SIGKILL, by when a second signal to any of the others would have come.
    clock = f"clock_{shell}_{signal}"
    tables[clock] = script(clock, "exec {w}", signal=signal, timeout=1)
    with Stop(shared, tables) as stop:
        stop.signals(1)
        stop.stops[clock].result()
    assert stop.signals() == {name: [f"SIG{signal}"] for name in tables}
    assert shared.lines(f"trap_{shell}_{signal}.trap") == ["trap"]
    if (shell, signal) != ("bash", "INT"):  # bash goes on if the command has survived SIGINT.
        assert shared.lines(f"list_{shell}_{signal}.next") == []


def test_a_worker_finishes_the_job_that_it_forked_wherever_it_runs(shared):
    lines = {
        "bare": "exec {w} forks",
        "in_shell": "{w} forks; :",
        "piped": "{w} forks | cat > {name}.out",
        "piped_trap": "trap : TERM; {w} forks | cat > {name}.out",
    }
    tables = {name: script(name, line) for name, line in lines.items()}
    tables["wrapped"] = behind_forwarder(script("wrapped", "{w} forks; :"))
    stop = Stop(shared, tables)
    for name in tables:
        shared.lines(f"{name}.job", 1)
    with stop:
        stop.signals(1)
    assert {name: shared.lines(f"{name}.job")[-1] for name in tables} == dict.fromkeys(
        tables, "finished"
    )
    assert shared.lines("piped.out") == shared.lines("piped_trap.out") == ["finished"]
    assert stop.signals() == {name: ["SIGTERM"] for name in tables}
    assert "DescendantsSignalled" in [it.type for it in shared.history("wrapped")]


def test_the_at_once_order_signals_the_job_too(shared):
    stop = Stop(shared, {"blunt": script("blunt", "exec {w} forks", order="at-once")})
    shared.lines("blunt.job", 1)
    with stop:
        stop.signals(1)
    assert shared.lines("blunt.job") == ["begun"]


def test_what_a_trap_runs_is_not_signalled(shared):
    line = "trap '" + witness("cleanup") + "' TERM; echo $$ > {name}.pid; sleep 600; :"
    tables = {"tidy": script("tidy", line), "later": script("later", "exec {w}", timeout=0.5)}
    with Stop(shared, tables) as stop:
        shared.lines("cleanup.pid", 1)
        stop.stops["later"].result()
    assert shared.lines("cleanup.signals") == []


def test_a_leftover_without_a_handler_has_not_been_passed_the_signal_and_gets_it_at_once(shared):
    line = "trap exit TERM; sleep 600 & echo $! > {name}.pid; wait"
    with Stop(shared, {"idiom": script("idiom", line, timeout="unlimited")}) as stop:
        until(lambda: not alive(stop.pids["idiom"]), "the leftover to end")


def test_a_suspended_descendant_is_woken_to_act_on_what_it_is_passed(shared):
    stop = Stop(shared, {"asleep": script("asleep", AT_ONCE["forwards"])})
    freeze(stop.pids["asleep"])
    with stop:
        assert stop.signals(1) == {"asleep": ["SIGTERM"]}


@pytest.mark.thorough
def test_a_process_that_may_have_been_passed_the_signal_gets_half_the_time_first(shared):
    tables = {
        "abandoned": script("abandoned", "trap exit TERM; {w} & wait", timeout=8),
        # The shell is passed the signal, and sits on it until its command has ended.
        "sat_on": behind_forwarder(script("sat_on", "trap : TERM; {w}; :", timeout=8)),
        "sat_on_int": behind_forwarder(script("sat_on_int", "{w}; :", signal="INT", timeout=8)),
    }
    with Stop(shared, tables) as stop:
        rows = {name: it.result() for name, it in stop.stops.items()}
    assert [len(it) for it in stop.signals().values()] == [1, 1, 1]
    for name in rows:
        times = {it["type"]: it["data"].get("at") for it in shared.events(name)[::-1]}
        signalled_at = (shared.folder / f"{name}.signals").stat().st_mtime
        assert signalled_at - times["SignalSent"] > 3.9
        assert "StopTimedOut" in times and not alive(stop.pids[name])


@pytest.mark.thorough
def test_a_job_that_outlasts_the_timeout_gets_sigkill_and_no_other_signal(shared):
    keeper = (
        "import signal, subprocess, sys; signal.signal(15, print); subprocess.run(sys.argv[1:])"
    )
    line = f"exec {sys.executable} -c '{keeper}' {{w}}"
    with Stop(shared, {"slow": script("slow", line, timeout=1)}) as stop:
        assert stop.stops["slow"].result()["last_exit"]["signal"] == "SIGKILL"
        assert not alive(stop.pids["slow"])
    assert stop.signals() == {"slow": []}


@pytest.mark.parametrize(
    "victims",
    [
        ["owner"],
        *(
            pytest.param(it, marks=pytest.mark.thorough)
            for it in (["guardian"], ["owner", "guardian"])
        ),
    ],
    ids="+".join,
)
def test_each_process_is_signalled_once_though_the_supervisor_is_killed_in_mid_stop(
    project, victims
):
    cases = ("list", "trap", "nested", "forwards", "forwards_and_exits", "daemon")
    tables = {name: script(name, AT_ONCE[name]) for name in cases}
    tables["wrapped"] = behind_forwarder(script("wrapped", "{w} forks; :"))
    # The next owner has to know that its leftover had no handler, or it waits for half an hour.
    idiom = script("idiom", "trap '{w}; exit' TERM; sleep 600 & echo $! > helper.pid; wait")
    project.apply(**tables, idiom=idiom, clock=script("clock", "exec {w}", timeout=1))
    for name in (*tables, "helper", "clock"):
        project.lines(f"{name}.pid", 1)
    project.lines("wrapped.job", 1)
    pids = [getattr(project, it) for it in victims]
    down = project.begin("down")
    until(lambda: list(project.folder.glob("*.signals")), "the first signal")
    kill(*pids)
    again = project.begin("down")
    for name in tables:
        project.lines(f"{name}.signals", 1)
    until(lambda: project.state("clock").run is None, "the stop of the clock")
    project.cue()
    for command in (down, again):
        command.communicate(timeout=PATIENCE)
    assert {name: project.lines(f"{name}.signals") for name in tables} == {
        name: ["SIGTERM"] for name in tables
    }
    assert project.lines("wrapped.job") == ["begun", "finished"]
    assert again.returncode == 0
    project.assert_nothing_runs()


@pytest.mark.thorough
def test_an_owner_that_dies_between_the_signal_and_its_record_causes_no_second_one(project):
    project.apply(once=script("once", "exec {w}", drain="until [ -e go ]; do sleep 0.02; done"))
    project.lines("once.pid", 1)
    stop = project.begin("stop", "once")
    project.row("once", stop_step="drain")
    owner = project.owner
    project.cue("go")
    while not (project.folder / "once.signals").exists():  # No pause: the commit is on its way.
        assert stop.poll() is None
    kill(owner)
    project.adopted("once")
    until(lambda: project.state("once").run.stopping.sent_at, "the record")
    project.cue()
    stop.communicate()
    assert project.lines("once.signals") == ["SIGTERM"]
