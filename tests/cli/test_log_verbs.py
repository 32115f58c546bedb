"""tail, replay, retry, verify, repair and compact, on a user's log with no owner running."""

import json
import os
import pty
import subprocess
import sys

import pytest

from durafold import AttemptFailed, Machine, Send
from durafold.blocking import open_engine
from durafold.log.reading import open_source
from tests.support import machines
from tests.support.following import followed
from tests.support.machines import Finish, Journal, Want, Work, is_done, journal, task, write
from tests.support.programs import (
    DURAFOLD,
    ENVIRONMENT,
    contents,
    durafold,
    eventually,
    hear,
    started,
)

APP = ("--app", "tests.support.machines:everything")


@pytest.fixture
def data(tmp_path):
    with open_engine(tmp_path / "data", [journal, task]) as engine:
        for line in ("one", "two", "three"):
            engine.send(journal, "k", write(line), cause="a test")
        engine.send(task, "t", Want())
    return tmp_path / "data"


def run(data, *arguments, status=0, **options):
    done = durafold(*arguments, "--data-dir", data, **options)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done


def json_lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def damage(data, text=b"two"):
    segment = data / "log/00000001.log"
    segment.write_bytes(segment.read_bytes().replace(text, text.upper()))


def test_tail_prints_a_line_an_event(data):
    lines = run(data, "tail").stdout.splitlines()
    assert lines[0].endswith('journal k  Written  line="one"') and len(lines) == 4
    assert lines[3].endswith('task t     Wanted   name="it"  -> Work')
    first, *_, last = events = json_lines(run(data, "tail", "--json"))
    assert [event["seq"] for event in events] == [1, 2, 3, 4] and first["at"].endswith("Z")
    assert [first[name] for name in ("machine", "key", "type", "data", "command", "cause")] == [
        *("journal", "k", "Written", {"line": "one"}, "Write", "a test")
    ]
    assert json_lines(run(data, "tail", "-n", "1", "--json")) == [last]


def test_tail_follows_commits_across_writers_segments_and_compaction(data):
    with started([*DURAFOLD, "tail", "-f", "-n", "1", "--json", "--data-dir", data]) as tail:
        assert json.loads(hear(tail))["seq"] == 4
        for seq in (5, 6, 7):
            with open_engine(data, [journal, task]) as engine:
                engine.send(journal, "k", write("more"))
                assert json.loads(hear(tail))["seq"] == seq
                engine.compact()


def test_following_says_what_compaction_took_and_polls_where_it_cannot_watch(data, monkeypatch):
    def no_inotify(*arguments, **options):
        raise OSError(24, "Too many open files")

    monkeypatch.setattr("watchfiles.watch", no_inotify)
    gaps = []
    chunks = followed(open_source(data), lambda *gap: gaps.append(gap))
    assert len(next(chunks)) == 4
    with open_engine(data, [journal, task]) as engine:
        engine.send(journal, "k", write("missed", "too"))
        engine.compact()
        engine.send(journal, "k", write("seen"))
    assert ([entry.seq for entry in next(chunks)], gaps) == ([7], [(5, 6)])


def test_a_verb_runs_with_its_standard_input_and_output_closed(data):
    argv = ["sh", "-c", '"$@" <&- >&-', "sh", *DURAFOLD, "tail", "--data-dir", data]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_tail_is_quiet_on_a_closed_pipe(data):
    reading, writing = os.pipe()
    os.close(reading)
    with started(
        [*DURAFOLD, "tail", "--data-dir", data], stdout=writing, stderr=subprocess.PIPE
    ) as it:
        os.close(writing)
        assert (it.stderr.read(), it.wait()) == ("", 0)


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_tail_colours_a_terminal_unless_told_not_to(data, no_color, coloured):
    ours, theirs = pty.openpty()
    environment = {**ENVIRONMENT, "NO_COLOR": no_color, "TERM": "xterm"}
    subprocess.run(
        [*DURAFOLD, "tail", "--data-dir", data], stdout=theirs, env=environment, check=True
    )
    assert (b"\x1b[" in os.read(ours, 4096)) == coloured
    os.close(ours), os.close(theirs)


def test_text_in_events_cannot_drive_a_terminal(data):
    hostile = "\x1b[2J\x9b\u202e\n\x7f\U000e0001é"
    with open_engine(data, [journal]) as engine:
        engine.send(journal, hostile, write(hostile))
    for arguments in (["tail"], ["replay", *APP], ["tail", "--json"]):
        output = run(data, *arguments).stdout
        assert output.replace("\n", "").isprintable() and "é" in output
    assert json.loads(output.splitlines()[-1])["data"]["line"] == hostile


def test_replay_prints_the_states_at_the_end_or_at_an_event(data):
    assert json_lines(run(data, "replay", "--json", *APP)) == [
        {
            "journal": {"k": {"lines": ["one", "two", "three"]}},
            "task": {"t": {"wanted": ["it"], "done": []}},
        }
    ]
    assert json_lines(run(data, "replay", "--json", "--at", 1, *APP)) == [
        {"journal": {"k": {"lines": ["one"]}}}
    ]
    assert 'pending: Work name="it"' in run(data, "replay", *APP).stdout
    assert "the log ends at 4" in run(data, "replay", "--at", 5, status=1).stderr


def test_replay_names_the_machines_it_has_no_code_for_even_one_named_like_a_built_in(data):
    namesake = Machine("process", Journal, machines.decide_journal, machines.evolve_journal)
    with open_engine(data, [namesake, journal, task]) as engine:
        engine.send(namesake, "k", write("mine"))
        assert run(data, "replay").stderr.endswith("--app MODULE:ATTR: journal, process, task\n")
        engine.compact()
    assert run(data, "replay").stderr.endswith("--app MODULE:ATTR: journal, process, task\n")


NEWER_APP = """
from durafold import *
class Pages(State):
    count: int = 0
class Write(Command): pass
class Written(Event, version=2):
    text: str
def decide(state, command: Write, ctx): return []
def evolve(state, event: Written): return Pages(state.count + 1)
def is_short(state): assert state.count < 3, "too long"
def make(convert, **options):
    upcasters = [Upcaster(Written, 1, convert)]
    return Machine("journal", Pages, decide, evolve, upcasters=upcasters, **options)
good = make(lambda fields: {"text": fields["line"]})
unreadable = make(dict)
strict = make(lambda fields: {"text": ""}, invariants=[is_short])
"""


def test_an_app_comes_from_the_current_folder_and_reading_changes_nothing(data, tmp_path):
    (tmp_path / "app.py").write_text(NEWER_APP)
    with (data / "log/00000001.log").open("ab") as segment:
        segment.write(b'{"seq":5,"torn')
    (data / "log/watermark").unlink()
    before = contents(tmp_path)
    app = ("--app", "app:good")
    assert json_lines(run(data, "tail", "--json", *app, cwd=tmp_path))[0]["data"] == {"text": "one"}
    assert "count = 3" in run(data, "replay", *app, cwd=tmp_path).stdout
    assert "ok: 4 events" in run(data, "verify", *app, "--without=task", cwd=tmp_path).stdout
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("app", "words"),
    [
        ("journal", "write MODULE:ATTR"),
        ("nowhere:journal", "No module named 'nowhere'"),
        ("tests.support.machines:jornal", "Its machines are: journal, diary"),
        ("tests.support.machines:Journal", "is not a machine"),
    ],
)
def test_a_wrong_app_is_a_usage_error(data, app, words):
    assert words in run(data, "replay", "--app", app, status=2).stderr


@pytest.mark.parametrize("verb", ["tail", "replay", "verify", "repair", "compact", "retry"])
def test_a_folder_without_a_log_is_named_and_left_alone(tmp_path, verb):
    assert "no durafold log in" in run(tmp_path / "typo", verb, status=1).stderr
    assert not list(tmp_path.iterdir())


def test_reading_verbs_do_not_import_trio(data):
    for verb in ("tail -f --until 4 --projection boxes", "replay", "diff 1", "verify"):
        argv = [
            sys.executable,
            "-X",
            "importtime",
            *DURAFOLD[1:],
            *verb.split(),
            "--data-dir",
            data,
        ]
        imported = subprocess.run(argv, capture_output=True, text=True, check=True).stderr
        assert "msgspec" in imported and "trio" not in imported


def test_verify_exits_3_on_damage_and_names_the_place(data):
    assert json_lines(run(data, "verify", "--json"))[0]["events"] == 4
    damage(data)
    done = run(data, "verify", "--json", status=3)
    (report,) = json_lines(done)
    assert f"00000001.log at offset {report['damage']['offset']}" in done.stderr
    assert run(data, "tail", status=3).stdout.count("\n") == 1


def test_verify_with_an_app_finds_unreadable_events_and_broken_invariants(data, tmp_path):
    (tmp_path / "app.py").write_text(NEWER_APP)
    for name, words in [
        ("unreadable", "event 1 (Written) can't be read"),
        ("strict", "journal 'k' breaks is_short (too long) after event 3"),
    ]:
        assert words in run(data, "verify", "--app", f"app:{name}", status=1, cwd=tmp_path).stderr
    with open_engine(data, [journal, task]) as engine:
        engine.send(journal, "k", write("wrong"))
        engine.compact()
    assert "no_line_is_wrong in the base" in run(data, "verify", *APP, status=1).stderr


RENAMED = Machine("diary", Journal, journal.decide, journal.evolve)


def test_verify_says_when_a_machine_may_have_been_renamed(data):
    said = run(data, "verify", "--app", "tests.cli.test_log_verbs:RENAMED", status=1).stderr
    assert "this log has no event of diary. If that machine was renamed" in said


def test_repair_says_exactly_what_it_drops_and_keeps_a_copy(data):
    assert "not damaged" in run(data, "repair").stdout
    damage(data)
    before = contents(data)
    (plan,) = json_lines(run(data, "repair", "--dry-run", "--json"))
    assert (plan["last_kept_seq"], plan["dropped_unreadable_seqs"]) == (1, [[2, 2]])
    assert [event["seq"] for event in plan["dropped_events"]] == [3, 4] and contents(data) == before
    said = run(data, "repair").stdout
    for words in ("kept the events up to 1", "event 2, which can't", '"three"', "before-repair-1"):
        assert words in said
    copy = (data / "before-repair-1/00000001.log").read_bytes()
    assert copy == before[data / "log/00000001.log"]
    assert (
        plan["dropped_bytes"][0]["size"] == len(copy) - (data / "log/00000001.log").stat().st_size
    )
    assert "ok: 1 event" in run(data, "verify").stdout


def test_compact_needs_every_machine_and_keeps_the_states(data):
    states = run(data, "replay", "--json", *APP).stdout
    assert "give --app for journal, task" in run(data, "compact", status=2).stderr
    assert "--keep: give a size" in run(data, "compact", "--keep", "some", status=2).stderr
    assert "compacted 0 events" in run(data, "compact", "--keep", "1MiB", *APP).stdout
    assert json_lines(run(data, "compact", "--json", *APP)) == [{"compacted": 4, "first_seq": 5}]
    assert (run(data, "replay", "--json", *APP).stdout, run(data, "tail").stdout) == (states, "")
    assert "compacted away" in run(data, "replay", "--at", 2, status=1).stderr


@pytest.mark.parametrize("compacted", [False, True])
def test_retry_resumes_a_parked_effect_in_a_running_program_without_its_code(data, compacted):
    def work(effect: Work, attempt):
        if attempt.number == 1:
            raise AttemptFailed("the quota is spent", park=True)
        return Finish()

    with open_engine(data, [journal, task], handlers=[work]) as engine:
        eventually(lambda: engine.pending_effects()[0].parked)
        if compacted:
            engine.send_all([Send(journal, "k", write("x"))])
            engine.compact()
        assert "no effect is parked" in run(data, "retry", "k").stdout
        assert json_lines(run(data, "retry", "k", "--json")) == [{"resumed": []}]
        assert "no instance" in run(data, "retry", "typo", status=1).stderr
        assert "Work of task t, which failed: the quota is spent" in run(data, "retry").stdout
        engine.wait(task, "t", is_done, timeout=30)
