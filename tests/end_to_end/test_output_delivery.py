import json
import re
import resource

from durafold.log.reading import read_log
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.output.model import output
from tests.end_to_end.project import alive, counter, kill, until
from tests.supervisor.output.site import Receiver

SINK = """
def keep(batch):
    with open({file!r}, "a") as file:
        for line in batch.lines:
            print(batch.process, batch.generation, batch.key, line.number, line.text, file=file)
"""


def test_every_line_reaches_the_receiver_under_one_number_whatever_is_killed(project):
    with Receiver() as receiver:
        project.up(f'output = {{ url = "{receiver.url}", token = "s3cret" }}', web=counter("web"))
        for victim in ("owner", "guardian"):
            before = len(receiver.records)
            until(lambda before=before: len(receiver.records) > before, "more lines")
            kill(getattr(project, victim))
            project.adopted("web")
        project.client.ask("restart", name="web")
        until(lambda: any(it["generation"] == 2 for it in receiver.records), "the new generation")
        project.run("down")
        counts = project.numbers("web.counts", 2)
        if read_log(project.data, MACHINES).state(output, "web").sessions:  # `down` lost patience.
            project.up("\n".join(project.config.read_text().splitlines()[:1]))
            until(lambda: not read_log(project.data, MACHINES).state(output, "web").sessions)
    seen = {(it["generation"], it["line"], it["text"]) for it in receiver.records}
    assert seen == {(g, n, str(n)) for g, last in enumerate(counts, 1) for n in range(1, last + 1)}
    assert len({(it["generation"], it["session"]) for it in receiver.records}) == 2
    assert "s3cret" not in project.run("tail", "-n", "100000", "--json").stdout


def test_a_sink_in_python_gets_the_last_words_and_a_flood_stays_within_its_limit(project):
    kept = project.folder / "kept"
    (project.folder / "sinks.py").write_text(SINK.format(file=str(kept)))
    project.up(
        'output = { sink = "sinks:keep" }',
        job={
            "command": "echo one; printf last",
            "restart": "never",
            "output": {"stdout_key": "job.out"},
        },
        flood={
            "command": "head -c 8000000 /dev/zero; echo end",
            "restart": "never",
            "output": {"limit": "1MiB"},
        },
    )
    for name in ("job", "flood"):
        project.row(name, state="exited")
        until(lambda name=name: not read_log(project.data, MACHINES).state(output, name).sessions)
    assert re.findall("job .*", kept.read_text()) == ["job 1 job.out 1 one", "job 1 job.out 2 last"]
    assert sum(it.stat().st_size for it in (project.data / "output/flood").rglob("*")) <= 1 << 20
    raw = project.run("logs", "flood", "--raw")
    missing = 8_000_004 - len(raw.stdout)
    assert raw.stdout.endswith("\0end\n") and f"{missing:,} bytes of stdout" in raw.stderr
    (horizon,) = read_log(project.data, MACHINES).state(output, "flood").horizons
    assert horizon.offset == missing


def test_what_a_full_disk_or_an_unattended_exit_may_have_cost_is_a_gap(project):
    wait = "until [ -e {} ]; do sleep 0.02; done"
    project.up(
        full={"command": wait.format("cue") + "; head -c 5000 /dev/zero", "restart": "never"},
        alone={"command": "echo one; " + wait.format("dead") + "; echo two", "restart": "never"},
    )
    until(lambda: project.output("alone"))
    pid = project.row("alone")["pid"]
    resource.prlimit(project.guardian, resource.RLIMIT_FSIZE, (1000, 1000))
    project.cue()
    project.row("full", state="exited")
    kill(project.owner, project.guardian)
    (project.folder / "dead").touch()
    until(lambda: not alive(pid))
    project.run("down")
    shown = project.run("logs", "--no-timestamps").stdout
    assert "full  | [durafold: 4,000 bytes of stdout are missing from generation 1]" in shown
    assert "alone | [durafold: generation 1 ended unattended" in shown
    events = list(map(json.loads, project.run("tail", "-n", "999", "--json").stdout.splitlines()))
    gaps = [(it["key"], it["data"]) for it in events if it["type"] == "GapRecorded"]
    told = [(key, gap["reason"], gap["end"]) for key, gap in gaps]
    assert told == [("full", "disk_full", 4000), ("alone", "unattended", None)]
    causes = {(it["key"], it["type"]): it["cause"] for it in events}
    for key in ("full", "alone"):  # Each pair is the result of one effect, so one commit.
        assert causes[key, "LogSessionOpened"] == causes[key, "ProcessStarted"]
        assert causes[key, "LogSessionRetired"] == causes[key, "GenerationEnded"]
