"""replay and diff."""

import io
import json
import sys

import pytest

from durafold import AttemptFailed
from durafold.blocking import open_engine
from tests.support.machines import Finish, Want, Work, Written, journal, task, write
from tests.support.programs import DURAFOLD, REPOSITORY, eventually
from tests.support.terminals import Terminal
from tests.support.viewing import APP, anywhere, call, objects, record, seqs  # noqa: F401

EXAMPLES = "tests.projections.examples"


@pytest.fixture(autouse=True)
def keep_the_tracer():
    """pdb leaves none behind, and coverage would miss every later test of this process."""
    tracer = sys.gettrace()
    yield
    if sys.gettrace() is not tracer:
        sys.settrace(tracer)


def populate(location):
    with open_engine(location, [journal, task]) as engine:
        engine.send(journal, "k", write("one"))
        engine.send(task, "t", Want())
        engine.send(journal, "k", write("two"))
        engine.send(task, "t", Finish())
        engine.send(journal, "other", write("fine", "wrong", "after"))
    return location


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return populate(tmp_path_factory.mktemp("replay") / "data")


def bare(text):
    """Without the times."""
    return [line[:4] + line[29:] if line[3:4].isdigit() else line for line in text.splitlines()]


def test_replay_stops_at_a_time_before_the_first_later_event(anywhere):  # noqa: F811
    record(anywhere, [(at, "journal", "k", Written(str(at))) for at in (0, 10, 20, 5, 30)])
    for time, last in [("11:00:00", 0), ("12:00:10", 2), ("12:00:20", 4), ("13:00:00", 5)]:
        said = call(anywhere, "replay", "--at", f"2026-03-01T{time}Z", *APP)
        assert said.out.startswith(f"after event {last}\n")
        assert (f"(version {last})" in said.out) == bool(last)


def test_a_time_that_compaction_has_passed_is_refused(tmp_path):
    with open_engine(populate(tmp_path), [journal, task]) as engine:
        engine.compact()
        engine.send(journal, "k", write("three"))
    assert "and their times with them" in call(tmp_path, "replay", "--at", "1h", status=1).err
    (step,) = objects(tmp_path, "replay", "--at", "now", "--step", "--since", 1, *APP)
    assert step["changes"] == [{"field": "lines[2]", "after": "three"}]


def test_step_shows_each_event_with_its_changes_and_its_effects(anywhere):  # noqa: F811
    assert bare(call(populate(anywhere), "replay", "--step", "--machine", "task", *APP).out) == [
        '   2  task t  Wanted    name="it"',
        '      + wanted[0] = "it"',
        '      pending: Work name="it"',
        '   4  task t  Finished  name="it"',
        '      - wanted[0] = "it"',
        '      + done[0] = "it"',
        '      no longer pending: Work name="it"',
    ]
    first, second, third = objects(anywhere, "replay", "--step", "--since", 2, "--at", 4, *APP)
    assert third["closed"] == [first["opened"][0]["idempotency_key"]]
    assert (second["version"], second["changes"]) == (2, [{"field": "lines[1]", "after": "two"}])


def test_step_shows_the_effects_of_a_machine_without_its_code(data):
    said = call(data, "replay", "--step", "--key", "t")
    assert "no longer pending: Work" in said.out and "for want of --app" in said.err
    assert objects(data, "replay", "--step")[0]["changes"] is None


@pytest.mark.parametrize(
    ("conditions", "seq"),
    [
        (["lines[1]=two"], 3),
        (['lines[-1]="fine"'], 5),
        (['done=["it"]'], 4),
        (["wanted=[]"], 4),
        (["event.type=Written", "event.key=other"], 5),
        (["event.data.line=after"], 7),
    ],
)
def test_until_stops_at_the_first_match(data, conditions, seq):
    options = [word for it in conditions for word in ("--until", it)]
    said = call(data, "replay", *options, "--json", *APP)
    assert said.err.endswith(f" at event {seq}\n")
    assert [json.loads(said.out)] == objects(data, "replay", "--at", seq, *APP)
    assert seqs(data, "replay", *options, "--step", *APP) == list(range(1, seq + 1))


def test_until_shows_the_event_and_can_start_later(data):
    said = call(data, "replay", "--until", "lines[0]=one", "--since", 2, "--key", "k", *APP)
    assert bare(said.out) == [
        '   3  journal k  Written  line="two"',
        '      + lines[1] = "two"',
        "after event 3",
        "journal k  (version 2)",
        '  lines = ["one","two"]',
    ]


def test_a_condition_that_is_never_met_fails_and_a_typo_is_pointed_out(data):
    said = call(data, "replay", "--until", "lines[0].x=9", *APP, status=1)
    assert said.err.endswith("no event up to 7 leads to lines[0].x=9\n")
    said = call(data, "replay", "--until", "line=one", *APP, status=1)
    assert "no state has such a field. They have: done, due, lines" in said.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--until 5", "use --at"),
        ("--until a[=1", "write FIELD=VALUE"),
        ("--since 2", "where --step or --until begins"),
        ("--html page.html --step", "--html does not go with --step"),
        ("--projection timers --key k --check", "does not go with --check, --key"),
    ],
)
def test_options_that_cannot_work_are_usage_errors(data, arguments, words):
    assert words in call(data, "replay", *arguments.split(), status=2).err


def test_check_finds_the_first_event_that_breaks_an_invariant(anywhere):  # noqa: F811
    said = call(populate(anywhere), "replay", "--check", *APP, status=1)
    assert said.err == "durafold: journal 'other' breaks no_line_is_wrong after event 6 (Written)\n"
    assert bare(said.out)[:6] == [
        "the event:",
        '   6  journal other  Written  line="wrong"',
        "the state before it (version 1):",
        '  lines = ["fine"]',
        "what it changed:",
        '  + lines[1] = "wrong"',
    ]
    *steps, last = objects(anywhere, "replay", "--check", "--step", *APP, status=1)
    assert len(steps) == 7 and last["error"]["code"] == "invariant_broken"
    assert (last["error"]["event"]["seq"], last["error"]["before"]) == (6, {"lines": ["fine"]})
    said = call(anywhere, "replay", "--check", "--at", 4, *APP)
    assert said.err == "durafold: the invariants of journal hold up to event 4\n"


def test_check_lets_pass_a_state_within_one_decision(tmp_path):
    with open_engine(tmp_path, [journal]) as engine:
        engine.send(journal, "k", write("a", "b"))
        engine.send(journal, "k", write("c", "d", "e"))
    check = ("replay", "--check", "--app", f"{EXAMPLES}:paired")
    assert "hold up to event 3" in call(tmp_path, *check, "--at", 3).err
    assert "breaks is_even after event 5" in call(tmp_path, *check, status=1).err
    assert "breaks is_even" in call(tmp_path, *check, "--until", "lines[4]=e", status=1).err


def test_a_reducer_that_raises_shows_the_event_and_the_untouched_state_before_it(data):
    said = call(data, "replay", "--app", f"{EXAMPLES}:raising", status=1)
    *lines, place, offer = bare(said.out)
    assert lines == [
        "the event:",
        '   3  journal k  Written  line="two"',
        "the state before it (version 1):",
        '  lines = ["one"]',
        "raised at:",
    ]
    assert place.endswith("in spoil: raise KeyError(event.line)") and "--pdb" in offer
    assert said.err.endswith("failed on event 3 (Written): KeyError: 'two'\n")
    (report,) = objects(data, "replay", "--app", f"{EXAMPLES}:raising", status=1)
    assert report["error"]["before"] == {"lines": ["one"]}


@pytest.mark.parametrize(
    ("option", "name", "function", "expression"),
    [
        ("--app", "raising", "spoil", "event"),
        ("--app", "forgetful", "forget", "event"),
        ("--projection", "choking", "choke", "record.event"),
    ],
)
def test_pdb_opens_in_the_reducer_at_that_event(
    data, monkeypatch, option, name, function, expression
):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"p {expression}\nquit\n"))
    said = call(data, "replay", option, f"{EXAMPLES}:{name}", "--pdb", status=1)
    assert f"){function}()" in said.out and "Written(line='two')" in said.out


def test_pdb_works_on_a_terminal(data):
    argv = [*DURAFOLD, "replay", "--pdb", "--app", f"{EXAMPLES}:raising", "--data-dir", data]
    with Terminal(argv, cwd=REPOSITORY) as terminal:
        terminal.until(lambda: "(Pdb)" in terminal.text)
        terminal.type("p event\r")
        terminal.until(lambda: "Written(line='two')" in terminal.text)
        terminal.type("continue\r")
        assert terminal.wait() == 1 and "Traceback" not in terminal.text


@pytest.mark.parametrize("view", [["diff", "0"], ["replay", "--html", "page.html"]], ids=" ".join)
def test_diff_and_the_timeline_show_where_a_reducer_raised_and_offer_pdb(
    data, view, tmp_path, monkeypatch
):
    view = [tmp_path / it if it.endswith(".html") else it for it in view]
    said = call(data, *view, "--app", f"{EXAMPLES}:raising", status=1).out
    assert 'Written  line="two"' in said and 'lines = ["one"]' in said and "--pdb" in said
    monkeypatch.setattr("sys.stdin", io.StringIO("quit\n"))
    assert ")spoil()" in call(data, *view, "--app", f"{EXAMPLES}:raising", "--pdb", status=1).out


def test_an_event_that_cannot_be_read_is_shown_as_it_is_stored(tmp_path):
    data = record(tmp_path, [(0, "task", "t", Written("odd"))])
    said = call(data, "replay", *APP, status=1)
    assert 'Written  line="odd"' in said.out and "has no event of that name" in said.err
    assert "--pdb" not in said.out


def test_the_events_in_front_of_damage_can_be_replayed(tmp_path):
    segment = populate(tmp_path) / "log/00000001.log"
    segment.write_bytes(segment.read_bytes().replace(b'"two"', b'"TWO"'))
    assert "pending: Work" in call(tmp_path, "replay", "--at", 2, *APP).out
    assert "+ wanted[0]" in call(tmp_path, "diff", 1, 2, *APP).out
    assert len(objects(tmp_path, "replay", "--step", *APP, status=3)) == 2
    for arguments in (["replay"], ["replay", "--at", 6], ["diff", 1], ["tail", "-n", 1]):
        assert "damaged" in call(tmp_path, *arguments, status=3).err


def test_an_instance_that_is_not_there_is_pointed_out(data):
    for verb in (["replay"], ["diff", 1]):
        assert "no instance matches --key typo" in call(data, *verb, "--key", "typo", *APP).err


def test_html_writes_the_timeline_up_to_a_point(data, tmp_path):
    call(data, "replay", "--html", tmp_path / "page.html", "--at", 3, *APP)
    assert (tmp_path / "page.html").read_text().lower().startswith("<!doctype html>")


def test_diff_compares_two_points_in_either_order(anywhere):  # noqa: F811
    assert call(populate(anywhere), "diff", 2, 4, *APP).out.splitlines() == [
        "from event 2 to event 4",
        "journal k  (version 1 -> 2)",
        '  + lines[1] = "two"',
        "task t  (version 1 -> 2)",
        '  - wanted[0] = "it"',
        '  + done[0] = "it"',
        '  no longer pending: Work name="it"',
    ]
    (back,) = objects(anywhere, "diff", 4, 2, "--machine", "task", *APP)
    (instance,) = back["instances"]
    assert (back["from"], back["to"], instance["versions"]) == (4, 2, [2, 1])
    assert [it["effect"] for it in instance["opened"]] == ["Work"] and not instance["closed"]


def test_diff_goes_to_the_end_by_default_and_takes_times_and_projections(data):
    assert "journal other  (version 0 -> 3)" in call(data, "diff", 4, *APP).out
    assert call(data, "diff", "now", 7, *APP).out == "from event 7 to event 7: no difference\n"
    counts = ("--projection", f"{EXAMPLES}:counts")
    assert call(data, "diff", 1, *counts).out.splitlines()[1:] == ["k: 1 -> 2", "+ other = 3"]
    assert "the log ends at 7" in call(data, "diff", 1, 8, status=1).err
    assert "for want of --app" in call(data, "diff", 1, 2).err


def test_diff_shows_an_effect_that_has_failed_meanwhile(tmp_path):
    def work(effect: Work, attempt):
        raise AttemptFailed("no room", park=True)

    with open_engine(tmp_path, [task], handlers=[work]) as engine:
        engine.send(task, "t", Want())
        eventually(lambda: engine.pending_effects()[0].parked)
    said = call(tmp_path, "diff", 1, *APP)
    assert 'still parked: Work name="it"  (attempt 1 failed: no room)' in said.out
