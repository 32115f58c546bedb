import json
import os
import subprocess

import pytest

from durafold.log.reading import read_log
from durafold.supervisor.output.model import output
from tests.end_to_end.project import SLEEP, alive, counter, kill, until


@pytest.fixture
def foreign():
    """Starts a process as another supervisor would have, writing to NAME.out and NAME.err."""
    started = []

    def start(project, name, command, **options):
        with (
            open(project.folder / f"{name}.out", "ab") as out,
            open(project.folder / f"{name}.err", "ab") as err,
        ):
            where = {"cwd": project.folder, "stdout": out, "stderr": err, **options}
            started.append(subprocess.Popen(command, start_new_session=True, **where))
        return started[-1].pid

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_an_adopted_process_keeps_its_pid_and_all_its_output_across_kills(project, foreign):
    pid = foreign(project, "web", counter("web")["command"])
    project.lines("web.out", 3)
    project.configure(web=counter("web"), other={"command": SLEEP})
    for _ in range(2):
        row = json.loads(project.run("adopt", "web", "--pid", str(pid), "--json").stdout)
        assert (row["state"], row["pid"], row["generation"]) == ("running", pid, 1)
    assert list(project.rows()) == ["web"]
    [session] = read_log(project.data, [output]).state(output, "web").sessions
    kill(project.owner, project.guardian)
    rows = project.apply()
    assert (rows["web"]["pid"], rows["web"]["generation"]) == (pid, 1)
    assert read_log(project.data, [output]).state(output, "web").sessions[0].id == session.id
    assert project.client.ask("restart", name="web")["generation"] == 2
    assert not alive(pid)
    project.numbers("web.starts", 2)
    project.client.ask("stop", name="web")
    project.assert_counted_without_loss("web")


def test_an_adopted_replica_is_probed_and_replaced_when_it_dies(shared, foreign):
    ready = {"command": "test $PORT = 4321 -o $DURAFOLD_PID != $(cat pid)"}
    shared.configure(pool={"command": SLEEP, "replicas": 2, "port": "auto", "ready": ready})
    pid = foreign(shared, "pool", SLEEP, env={"PORT": "4321"}, stderr=subprocess.DEVNULL)
    (shared.folder / "pid").write_text(str(pid))
    assert "its stderr is not a file" in shared.run("adopt", "pool#1", "--pid-file", "pid").stderr
    shared.row("pool#1", state="running", pid=pid, port=4321)
    assert list(shared.apply()) == ["pool#0", "pool#1"]
    kill(pid)
    assert shared.row("pool#1", state="running", generation=2)["last_exit"]["signal"] == "SIGKILL"


def test_adopt_refuses_what_is_gone_or_supervised_and_a_name_that_is_in_use(shared, foreign):
    def refusal(name, pid):
        return shared.run("adopt", name, "--pid", str(pid), status=1).stderr

    child = shared.apply(busy={"command": SLEEP})["busy"]["pid"]
    shared.configure(busy={"command": SLEEP}, vacant={"command": SLEEP})
    stranger, gone = foreign(shared, "stranger", SLEEP), foreign(shared, "gone", ["true"])
    until(lambda: not alive(gone))
    assert "there is no live process" in refusal("vacant", gone)
    assert "supervised already, as part of busy" in refusal("vacant", child)
    assert "busy has a process already" in refusal("busy", stranger)
    assert "durafold itself runs under" in refusal("vacant", os.getpid())
    (shared.folder / "pid").write_text(f"{stranger}\n")
    os.utime(shared.folder / "pid", (0, 0))
    assert "is stale" in shared.run("adopt", "vacant", "--pid-file", "pid", status=1).stderr
    assert alive(stranger) and list(shared.rows()) == ["busy"]
    kill(stranger)
