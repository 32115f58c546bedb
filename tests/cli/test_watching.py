"""`top`, `metrics` and `doctor`: on a user's log, a live supervisor and a copy of its folder."""

import errno
import http.client
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import termios

import pytest
from click.shell_completion import ShellComplete
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families
from rich.cells import cell_len

from durafold import AttemptFailed, Handler, Retry, Send
from durafold.blocking import open_engine
from durafold.kits.cleanup import model as leases
from durafold_projections.cli.main import durafold
from durafold_projections.cli.metrics_server import MOST_CONNECTIONS
from durafold_projections.doctor.diagnosis import of_supervisor
from durafold_projections.top.metrics import collect, exposition
from durafold_projections.top.screen import Screen, frame
from durafold_projections.top.vitals import Monitor
from tests.end_to_end.project import SLEEP, Project, kill_all_in, until
from tests.support.invoking import invoke
from tests.support.machines import Arm, Want, Work, alarm, journal, task, write
from tests.support.programs import DURAFOLD, contents, eventually, hear, started
from tests.support.terminals import Terminal

HOSTILE = "\x1b]0;owned\x07[red]界\x9b"
MACHINES = [journal, task, alarm, leases.cleanup]
# It is large only with its child.
LARGE = f"{sys.executable} -ISc 'import time; x = b\"x\" * (40 << 20); time.sleep(600)' & wait"


@pytest.fixture
def data(tmp_path):
    """A user's log with a parked effect, a timer and a cleanup that has begun."""

    def work(effect: Work, attempt):
        raise AttemptFailed(f"no luck {HOSTILE}", park=True)

    with open_engine(tmp_path / "data", MACHINES, handlers=[work]) as engine:
        engine.send(task, "stuck", Want())
        eventually(lambda: engine.pending_effects(task)[0].parked)
        engine.send(alarm, "clock", Arm(3600))
        engine.send(leases.cleanup, "here", leases.Hold("it", (leases.Resource("dir", "a"),)))
        engine.send(leases.cleanup, "here", leases.Release("it"))
        engine.send(journal, HOSTILE, write(HOSTILE))
    return tmp_path / "data"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("watched"))
    try:
        project.apply(
            again={"command": SLEEP},
            broken={"command": "exit 3", "restart": "never"},
            large={"command": LARGE},
            worker={"command": SLEEP, "replicas": 2},
        )
        project.client.ask("restart", name="again")
        project.row("broken", state="exited")
        monitor = Monitor(str(project.data))
        until(lambda: (monitor.sample().processes[2].memory or 0) > 40 << 20)
        yield project
    finally:
        kill_all_in(project.folder)


def parsed(text):
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def scrape(port, path="/metrics"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("GET", path)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()
    except ConnectionError:
        return None, ""
    finally:
        connection.close()


def test_metrics_count_parked_effects_timers_and_cleanups_of_a_users_log(data):
    values = parsed(invoke("metrics", "--data-dir", data).out)
    assert values["durafold_effects_parked", "task"] == 1
    assert values["durafold_effects_parked", "journal"] == 0
    assert values["durafold_timers_pending", "alarm"] == 1
    assert values["durafold_effects_pending", "alarm"] == 0
    assert (values["durafold_cleanups_pending",], values["durafold_events_total",]) == (1, 6)
    assert ("durafold_owner_up",) not in values
    samples = [
        it
        for family in invoke("metrics", "--json", "--data-dir", data).json["metrics"]
        for it in family["samples"]
    ]
    assert {(it["name"], *it["labels"].values()): it["value"] for it in samples} == values


def test_metrics_give_a_supervisors_commits_fsync_time_restarts_and_memory(site):
    before = parsed(invoke("metrics", "--data-dir", site.data).out)
    site.client.ask("signal", name="worker", signal="SIGCONT")
    text = invoke("metrics", "--data-dir", site.data).out
    values, kinds = parsed(text), {it.name: it.type for it in text_string_to_metric_families(text)}
    assert (kinds["durafold_commits"], kinds["durafold_fsync_seconds"]) == ("counter", "histogram")
    for name in ("commits_total", "fsync_seconds_count", "fsync_seconds_sum"):
        assert values[f"durafold_{name}",] > before[f"durafold_{name}",] > 0
    buckets = {float(it[1]): n for it, n in values.items() if it[0].endswith("_bucket")}
    assert [buckets[bound] for bound in sorted(buckets)] == sorted(buckets.values())
    assert buckets[math.inf] == values["durafold_fsync_seconds_count",]
    assert values["durafold_process_restarts_total", "again"] == 1
    assert values["durafold_process_restarts_total", "worker#1"] == 0
    assert values["durafold_process_state", "broken", "exited"] == values["durafold_owner_up",] == 1
    memory = "durafold_process_memory_bytes"
    assert values[memory, "large"] > 40 << 20 > values[memory, "again"] > 0


def test_commits_are_counted_as_commits_and_not_as_events(tmp_path):
    with open_engine(tmp_path, MACHINES) as engine:
        engine.send_all([Send(journal, "k", write("a", "b")), Send(task, "t", Want())])
        engine.send(journal, "k", write("c"))
        assert (engine._ledger.meter.commits, sum(engine._ledger.meter.buckets)) == (2, 2)


def test_the_metrics_server_follows_the_log_through_compaction_idle_clients_and_damage(data):
    argv = [*DURAFOLD, "metrics", "--listen", "0", "--data-dir", data]
    with started(argv, stderr=subprocess.DEVNULL) as server:
        port = int(hear(server).removeprefix("serving http://127.0.0.1:").removesuffix("/metrics"))
        assert scrape(port, "/")[0] == 404
        with open_engine(data, MACHINES) as engine:
            engine.retry()
            engine.compact()
            engine.send(journal, "k", write("sound"))
        values = parsed(scrape(port)[1])
        assert (values["durafold_effects_parked", "task"], values["durafold_events_kept",]) == (
            0,
            1,
        )

        idle = []
        while len(idle) < MOST_CONNECTIONS or scrape(port)[0] is not None:
            assert len(idle) < 4 * MOST_CONNECTIONS
            idle.append(socket.create_connection(("127.0.0.1", port)))
        for connection in idle:
            connection.close()
        eventually(lambda: scrape(port)[0] == 200)
        assert "in use" in invoke("metrics", "--listen", port, "--data-dir", data, status=1).err

        (data / "log/base").write_text("damage")
        eventually(lambda: scrape(port) == (503, "the log can't be read: corrupt_log\n"))
        server.terminate()
        assert server.wait() == 0


@pytest.mark.parametrize("address", ["", "http://x:1", "70000", "a b:1", "::1:80"])
def test_metrics_refuses_a_malformed_address(data, address):
    assert "HOST:PORT" in invoke("metrics", "--listen", address, "--data-dir", data, status=2).err


def test_top_on_a_terminal_shows_processes_and_obeys_keys_and_resizing(site):
    with Terminal([*DURAFOLD, "top", "--interval", "0.2"], cwd=site.folder) as top:

        def row(name):
            return next((it.split() for it in top.screen if it.startswith(f"{name} ")), [""] * 7)

        top.until(lambda: row("again")[6].endswith("%"))
        assert row("again")[1:4] == ["running", str(site.row("again")["pid"]), "1"]
        assert float(row("large")[4]) > 40 and row("large")[5] == "MiB"
        assert row("broken")[-3:] == ["exit", "code", "3"] and "\x1b[32mrunning" in top.raw
        assert f"owner {site.owner}" in top.screen[0] and len(top.screen) == 30
        titles = [it.split()[0] for it in top.screen if it[:6].isupper() and it[0].isalpha()]
        assert titles == ["PROCESS", "TROUBLE", "LATELY"] and "4 running" in top.screen[1]
        assert any(it.startswith("broken") and "has failed: exit code 3" in it for it in top.screen)
        assert any("started as pid" in it for it in top.screen)
        assert not any("generation=" in it or "Offset" in it for it in top.screen)

        top.type("s")
        top.until(lambda: "(memory)" in top.screen[-1] and top.screen[4].startswith("large"))
        top.type("sss")
        top.resize(40, 11)
        top.until(lambda: len(top.screen) == 11 and row("PROCESS")[1:4] == ["1-3", "of", "5"])
        assert max(map(cell_len, top.screen)) < 40
        top.type("\x1b[B" * 9 + "k")
        top.until(lambda: row("PROCESS")[1] == "2-4")
        top.type("q")
        assert top.wait() == 0 and top.raw.endswith("\x1b[?25h\x1b[?1049l")
        assert termios.tcgetattr(top.slave) == top.modes


def test_top_follows_a_users_log_without_colour_or_escapes_and_restores_the_terminal(data):
    argv = [*DURAFOLD, "top", "--interval", "0.1", "--data-dir", data]
    with Terminal(argv, NO_COLOR="1") as top:
        top.until(lambda: any("parked after 1 failure: no luck" in it for it in top.screen))
        with open_engine(data, MACHINES) as engine:
            engine.send(journal, "k", write("the latest news"))
        top.until(lambda: any("the latest news" in it for it in top.screen))

        top.process.send_signal(signal.SIGTSTP)
        os.waitpid(top.process.pid, os.WUNTRACED)
        assert termios.tcgetattr(top.slave) == top.modes
        top.process.send_signal(signal.SIGCONT)
        (data / "log").rename(data / "gone")
        top.until(lambda: any("not up to date" in it for it in top.screen))
        top.process.terminate()
        assert top.wait() == 0 and termios.tcgetattr(top.slave) == top.modes
    assert r"\x1b]0;owned\x07[red]界\x9b" in top.text
    assert top.text.replace("\r\n", "").isprintable() and "\x1b[0m" not in top.raw


def test_top_prints_one_plain_screen_into_a_pipe_or_json(data):
    text = invoke("top", "--data-dir", data).out
    assert "6 events, 2 pending, 0 failing, 1 parked, 1 timer, 1 cleanup" in text
    assert text.index("task stuck") < text.index("cleanup here") < text.index("alarm clock")
    said = invoke("top", "--json", "--data-dir", data)
    assert (text + said.out).replace("\n", "").isprintable()
    assert said.json["events"][-1]["key"] == HOSTILE and said.json["cleanups"][0]["lease"] == "it"


def test_tail_fits_80_columns_and_tells_a_supervisors_events_in_words(site, data):
    with Terminal([*DURAFOLD, "tail", "--key", "broken"], columns=80, cwd=site.folder) as tail:
        assert tail.wait() == 0
    assert "process broken  generation 1 exited with code 3" in tail.text
    with open_engine(data, MACHINES) as engine:
        engine.send(journal, "k", write("界 and more " * 30))
    with Terminal([*DURAFOLD, "tail", "--data-dir", data], columns=80) as mine:
        assert mine.wait() == 0
    assert max(map(cell_len, (tail.text + mine.text).split("\r\n"))) <= 80
    assert "界 and more " * 30 in " ".join(mine.text.split())


def test_top_fits_any_screen(site, data):
    mine = Monitor(str(data), 10).sample()
    vitals = replace(Monitor(str(site.data)).sample(), pending=mine.pending, recent=mine.recent)
    for width, height in [(1, 0), (2, 1), (9, 5), (33, 9), (47, 12), (80, 24)]:
        lines = frame(vitals, Screen(width, height, scroll=99))
        assert len(lines) <= height and all(line.cell_len <= width for line in lines)


def test_top_and_metrics_tell_releases_apart_and_show_the_proxy(site):
    vitals = Monitor(str(site.data)).sample()
    counts = {"connections": 3, "requests": 2, "websockets": 1, "waiting": 0}
    status = {
        **vitals.status,
        "proxy": {"listen": "127.0.0.1:0", "port": 8182, "pid": 1, "error": None, **counts},
        "processes": [{**vitals.status["processes"][0], "release": it} for it in ("v1", "v2")],
    }
    twins = [replace(vitals.processes[0], release=it) for it in ("v1", "v2")]
    vitals = replace(vitals, status=status, processes=twins)
    text = "\n".join(line.plain for line in frame(vitals, Screen(100, 30)))
    assert "proxy on port 8182: 3 connections, 2 requests, 1 websocket, 0 waiting" in text
    values = parsed(exposition(collect(vitals, None)))
    assert values["durafold_proxy_requests",] == 2
    for release in ("v1", "v2"):
        assert f"again:{release}" in text
        assert values["durafold_process_restarts_total", "again", release] == 1


def test_top_keeps_trouble_in_sight_however_many_processes_there_are(site):
    vitals = Monitor(str(site.data)).sample()
    status = {
        **vitals.status,
        "processes": vitals.status["processes"][:1] * 99 + vitals.status["processes"],
        "releases": [{"id": "v2", "error": "web exited with code 1"}],
    }
    vitals = replace(vitals, status=status, processes=vitals.processes[:1] * 99 + vitals.processes)
    status["processes"][0]["last_exit"] = None
    said = [" ".join(line.plain.split()) for line in frame(vitals, Screen(79, 23))]
    assert "broken has failed: exit code 3" in said
    assert "release v2 has failed: web exited with code 1" in said


def test_a_copied_folder_shows_no_live_process_and_is_left_unchanged(site, tmp_path):
    def special(folder, names):
        paths = {name: os.path.join(folder, name) for name in names}
        odd = [n for n, it in paths.items() if not (os.path.isfile(it) or os.path.isdir(it))]
        return [*odd, "runtimes"]

    shutil.copytree(site.data, copy := tmp_path / "copy", ignore=special)
    before = contents(copy)
    seen = invoke("top", "--json", "--data-dir", copy).json
    assert seen["owner"] is None and {(it["pid"], it["memory"]) for it in seen["processes"]} == {
        (None, None)
    }
    values = parsed(invoke("metrics", "--data-dir", copy).out)
    assert values["durafold_owner_up",] == 0 and ("durafold_commits_total",) not in values
    assert values["durafold_process_restarts_total", "again"] == 1
    assert "has no owner and no guardian" in invoke("doctor", "--data-dir", copy).out
    assert contents(copy) == before


def test_send_keeps_a_users_machine_out_of_the_supervisors_log(site):
    app = ("--app", "tests.support.machines:task")
    said = invoke("send", "task", "t", "Want", *app, "-c", site.config, status=2)
    assert "is the supervisor's data folder" in said.err


def test_progress_is_reported_only_to_the_sample_that_asked(data):
    monitor, heard = Monitor(str(data)), []
    monitor.sample(lambda *counts: heard.append(counts))
    with open_engine(data, MACHINES) as engine:
        engine.send(journal, "k", write("more"))
    assert monitor.sample().last_seq == 7 and heard == [(6, 6)]


def test_completion_knows_a_supervisors_replicas(site):
    complete = ShellComplete(durafold, {}, "durafold", "").get_completions
    for typed, wanted in [("w", ["worker"]), ("worker#", ["worker#0", "worker#1"])]:
        found = complete(["stop", "--data-dir", str(site.data)], typed)
        assert [it.value for it in found] == wanted


@pytest.mark.parametrize("verb", ["top", "metrics", "export", "doctor"])
def test_a_verb_that_needs_no_code_takes_app_all_the_same(data, verb):
    app = ("--app", "tests.support.machines:everything")
    assert "task" in invoke(verb, *app, "--data-dir", data, status=verb == "doctor").out


def findings(*arguments, status=0):
    report = invoke("doctor", "--json", *arguments, status=status).json
    assert report["ok"] == (status == 0)
    return {(it["topic"], it["level"]): it["detail"] for it in report["findings"]}


def test_doctor_examines_a_running_supervisor(site):
    found = findings("-c", site.config)
    assert found["supervisor", "ok"] == f"the owner, pid {site.owner}, answers"
    assert "durafold why broken" in found["processes", "warning"]
    assert {("config", "ok"), ("system", "ok"), ("log", "ok"), ("effects", "ok")} <= found.keys()
    assert "Did you mean 'large'" in invoke("doctor", "lagre", "-c", site.config, status=1).err


def test_doctor_reports_an_owner_that_does_not_answer(site, monkeypatch):
    monkeypatch.setattr("durafold_projections.doctor.diagnosis._PING_PATIENCE", 0.05)
    monkeypatch.setattr("durafold_projections.cli.doctor._PREFLIGHT_PATIENCE", 0.05)
    os.kill(owner := site.owner, signal.SIGSTOP)
    try:
        assert (
            "Killing it is safe" in findings("-c", site.config, status=1)["supervisor", "problem"]
        )
    finally:
        os.kill(owner, signal.SIGCONT)


def test_doctor_finds_parked_effects_an_open_folder_and_damage(data):
    data.chmod(0o777)
    found = findings("--data-dir", data, status=1)
    assert "durafold retry" in found["effects", "problem"] and "777" in found["folder", "warning"]
    assert invoke("doctor", "--data-dir", data, status=1).out.replace("\n", "").isprintable()
    segment = data / "log/00000001.log"
    segment.write_bytes(segment.read_bytes().replace(b"clock", b"CLOCK"))
    assert "durafold repair" in findings("--data-dir", data, status=3)["log", "problem"]


def test_doctor_foresees_a_taken_port_and_goes_on_past_a_wrong_config(tmp_path):
    project = Project(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        project.configure(web={"command": SLEEP, "port": taken.getsockname()[1]})
        assert "is taken" in findings("-c", project.config)["ports", "warning"]
        project.configure(f"proxy.listen = {taken.getsockname()[1]}")
        assert "the proxy: port" in findings("-c", project.config)["ports", "warning"]
    project.configure(web={"comand": SLEEP})
    found = findings("-c", project.config, status=2)
    assert "command" in found["config", "problem"] and ("system", "ok") in found
    assert not project.data.exists()


def _failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


def _disk(free, inodes=1):
    return lambda path: os.statvfs_result((1, 1, 1 << 40, free, free, 10, inodes, inodes, 0, 255))


DIAGNOSIS = "durafold_projections.doctor.diagnosis"


@pytest.mark.parametrize(
    ("name", "stand_in", "topic", "level", "words"),
    [
        (
            "durafold.os.syscalls.pidfd_open",
            _failing(errno.ENOSYS),
            "system",
            "problem",
            "Linux 5.3",
        ),
        ("resource.getrlimit", lambda kind: (8, 8), "system", "problem", "open"),
        (f"{DIAGNOSIS}.Inotify", _failing(errno.EMFILE), "system", "warning", "max_user_instances"),
        ("os.access", lambda path, mode: False, "folder", "problem", "can't write"),
        ("os.statvfs", _disk(0), "folder", "problem", "is full"),
        ("os.statvfs", _disk(1 << 40, inodes=0), "folder", "problem", "is full"),
        ("os.statvfs", _disk(100 << 20), "folder", "warning", "100 MiB free"),
        (f"{DIAGNOSIS}._file_system", lambda path: "tmpfs", "folder", "warning", "reboot"),
        (f"{DIAGNOSIS}._file_system", lambda path: "nfs4", "folder", "warning", "local disk"),
    ],
)
def test_doctor_finds_what_the_machine_lacks(
    tmp_path, monkeypatch, name, stand_in, topic, level, words
):
    project = Project(tmp_path)
    project.configure(web={"command": SLEEP, "replicas": 50})
    with monkeypatch.context() as patch:
        patch.setattr(name, stand_in)
        found = findings("-c", project.config, status=level == "problem")
    assert words in found[topic, level]


def test_doctor_warns_of_a_failing_effect_and_a_failing_cleanup(tmp_path):
    def work(effect: Work, attempt):
        raise AttemptFailed("no luck")

    held = leases.Resource("dir", "a")
    handlers = [Handler(work, retry=Retry(delay=3600, max_delay=3600))]
    with open_engine(tmp_path / "data", MACHINES, handlers=handlers) as engine:
        engine.send(task, "t", Want())
        eventually(lambda: engine.pending_effects(task)[0].failures)
        engine.send(leases.cleanup, "here", leases.Hold("it", (held,)))
        engine.send(leases.cleanup, "here", leases.Release("it"))
        engine.send(leases.cleanup, "here", leases.NoteFailure("it", held, "still there"))
    found = findings("--data-dir", tmp_path / "data")
    assert "attempt 1: no luck" in found["effects", "warning"]
    assert found["cleanups", "warning"] == "it of here is not released yet: still there"


def test_doctor_warns_of_a_supervisor_that_was_not_shut_down(site, tmp_path):
    invoke("export", tmp_path / "log.jsonl", "-c", site.config)
    invoke("import", tmp_path / "log.jsonl", "--data-dir", tmp_path / "copy")
    assert "not shut down" in findings("--data-dir", tmp_path / "copy")["supervisor", "warning"]


def test_doctor_reports_a_missing_guardian_and_a_proxy_that_cannot_listen(site):
    status = site.client.status() | {"guardian": None, "proxy": {"error": "the port is taken"}}
    found = {(it.topic, it.level): it.detail for it in of_supervisor(site.client, status)}
    assert "there is no guardian" in found["supervisor", "warning"]
    assert found["proxy", "problem"] == "the port is taken"
