"""Flows in every view, with their code and without."""

import json
import shutil

import pytest
from click.testing import CliRunner

from durafold import Command, Event, Machine, Refused, State, UsageError
from durafold.blocking import open_engine
from durafold.flows import Run, flow
from durafold_projections.cli.demo import flows as scene
from durafold_projections.cli.demo.stage import Stage
from durafold_projections.cli.main import durafold
from durafold_projections.graph import diagram
from tests.support import postgres
from tests.views import trips
from tests.views.support import explained, invoke, texts
from tests.views.trips import APP, charge, line_of, trip

either = pytest.mark.parametrize("app", [APP, ()], ids=["with code", "without"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return trips.record(tmp_path_factory.mktemp("trips") / "data")


@pytest.fixture(
    scope="module", params=["folder", pytest.param("postgresql", marks=pytest.mark.thorough)]
)
def log(request):
    if request.param == "folder":
        return request.getfixturevalue("folder")
    return trips.record(postgres.shared().url(schema=postgres.fresh_schema()))


def out(data, *arguments):
    return invoke(*arguments, data=data).stdout


@either
def test_why_shows_the_line_at_which_a_run_waits_for_a_message(log, app):
    it, line = explained(log, "large", *app), line_of("await run.receive(Approve)")
    assert it["summary"] == (
        f"trip large is at the stage 'approval', and waits at {line} for the message Approve"
    )
    assert [(wait["line"], wait["effect"]) for wait in it["awaiting"]] == [(line, "")]
    assert it["asked"]["cause"] == "the customer of large"


@either
def test_why_follows_a_run_to_the_step_of_its_child_that_is_failing(log, app):
    it = explained(log, "stuck", *app)
    [child] = it["related"]
    assert f'for the child stay(city="Busy"), as {child["key"]}' in it["summary"]
    [wait] = child["awaiting"]
    assert wait["text"] == f'#1 at {line_of("await reserve")}: the step reserve(city="Busy")'
    assert (wait["failures"], wait["error"]) == (1, "the hotel does not answer")
    assert child["asked"]["cause"] == "the customer of stuck"
    assert [link["key"] for link in child["asked"]["through"]] == ["stuck"]


@either
def test_why_follows_a_failed_run_to_the_child_that_failed(log, app):
    it = explained(log, "lost", *app)
    assert it["summary"].startswith(f"trip lost failed at {line_of('run.all')}: stay failed")
    assert it["asked"]["cause"] == "the customer of lost" and not it["asked"]["through"]
    assert 'the step refund(payment="payment-900")' in texts(it)[-2]
    assert [line["failure"] for line in it["chain"]][-2:] == [True, True]
    [child] = it["related"]
    assert child["summary"].endswith(f"{line_of('await reserve')}: reserve failed: no such city")


def test_why_tells_of_timeouts_sleeps_cancels_and_unread_messages(folder):
    late = explained(folder, "late")
    assert texts(late)[-1].startswith(
        "#1 Approve did not come in time; #2 awaits the end of a sleep"
    )
    assert late["awaiting"][0]["next_at"] == pytest.approx(late["chain"][-1]["at"] + 2 * 86400)
    dropped = explained(folder, "dropped")
    assert dropped["asked"]["cause"] == "a change of mind"
    assert "started with cents=250000" in texts(dropped)[0]
    early = explained(folder, "early")
    assert early["summary"] == "trip early has not been started"
    assert early["notes"][0].startswith("It has 1 unread message: Approve(by=")


@either
def test_tail_says_what_each_event_means_and_its_json_is_as_stored(folder, app):
    lines = out(folder, "tail", "--key", "lost", *app).splitlines()
    said = [line.partition(" flow.")[2].split(None, 1)[1] for line in lines]
    assert said[:3] == [
        'started with cents=900, cities=["Atlantis"]',
        f"#1 awaits the step charge(cents=900), at {line_of('await charge')}",
        '#1 charge returned "payment-900"',
    ]
    assert "#2 stay failed, and may have happened: reserve failed: no such city" in said
    first = json.loads(out(folder, "tail", "--key", "lost", "--json", *app).splitlines()[0])
    assert first["data"]["arguments"] == '{"cents":900,"cities":["Atlantis"]}'


@either
def test_list_shows_where_each_run_stands(log, app):
    rows = {
        it.split()[0]: it.split(None, 4)[2:]
        for it in out(log, "list", "trip", *app).split("\n")
        if it
    }
    assert rows["KEY"] == ["PHASE", "STAGE", "DETAIL"]
    assert rows["done"][::2] == ["succeeded", 'succeeded with ["a room in Rome","a room in Oslo"]']
    assert rows["large"][1] == "approval" and rows["large"][2].endswith("for the message Approve")
    assert "failing: reserve" in out(log, "list", "stay", "--failing", *app)


def test_list_gives_the_same_page_where_a_long_log_is_read_by_key(log, monkeypatch):
    with_code = out(log, "list", "trip", "-n", 3, *APP)
    assert out(log, "list", "trip", "-n", 3) == with_code
    monkeypatch.setattr("durafold_projections.listing._EVENTS_A_KEY", 1)
    assert out(log, "list", "trip", "-n", 3) == with_code


@either
def test_replay_shows_a_run_without_the_history_that_it_keeps(folder, app):
    done = invoke("replay", "--key", "large", *app, data=folder)
    assert done.stderr == "" and done.stdout.splitlines()[2:] == [
        '  phase = "running"',
        '  stage = "approval"',
        '  arguments = {"cents":250000,"cities":[]}',
        f"  #1 awaits the message Approve, at {line_of('await run.receive(Approve)')}",
    ]
    steps = out(folder, "replay", "--key", "done", "--step", *app)
    assert 'phase: "running" -> "succeeded"' in steps and "history" not in steps
    assert "trip lost" in out(folder, "replay", "--until", "arguments.cents=900", *app)
    changes = out(folder, "diff", 1, 2, "--key", "done", *app)
    assert '"arguments":{"cents":1200}' in changes and "pending: #1 charge(cents=1200)" in changes


def test_a_run_is_known_without_its_code_after_compaction(folder, tmp_path):
    data = shutil.copytree(folder, tmp_path / "data")
    with open_engine(data, trips.everything) as engine:
        engine.compact()
    [child] = explained(data, "stuck")["related"]
    assert "waits at trips.py:" in child["summary"] and child["awaiting"][0]["failures"] == 1
    assert "for the message Approve" in out(data, "list", "trip")


def test_no_text_of_a_run_can_drive_a_terminal(folder):
    for verb in (
        ["tail"],
        ["why", "nasty"],
        ["why", "early"],
        ["list", "trip"],
        ["replay"],
        ["replay", "--step"],
        ["diff", 0],
    ):
        shown = out(folder, *verb)
        assert "onerror" in shown and shown.replace("\n", "").isprintable(), verb


class Plain(State):
    pass


class Go(Command):
    pass


class Lookalike(Event, name="flow.Started"):
    colour: str


def decide(state, command: Go, ctx):
    return [Lookalike("red")]


def evolve(state, event: Lookalike):
    return state


def test_a_machine_whose_event_only_has_the_name_of_a_flows_is_not_taken_for_one(tmp_path):
    machine = Machine("plain", Plain, decide, evolve)
    with open_engine(tmp_path, [machine]) as engine:
        engine.send(machine, "k", Go())
    assert 'colour="red"' in out(tmp_path, "tail")
    assert explained(tmp_path, "k")["state"] is None
    assert out(tmp_path, "list", "plain").split() == ["KEY", "VERSION", "k", "1"]


def test_send_starts_a_run_gives_it_a_message_and_cancels_it(tmp_path):
    def send(*words):
        return out(tmp_path / "data", "send", "trip", "k", *words, *APP, "--create")

    assert "awaits the message Approve" in send("start", '{"cents": 100000, "cities": ["Rome"]}')
    assert "changed nothing" in send("start", '{"cities": ["Rome"], "cents": 100000}')
    assert "awaits the step charge(cents=100000)" in send("Approve", '{"by": "ada"}')
    assert "charge(cents=100000) (which is to stop)" in send("cancel")
    with pytest.raises(Refused, match="other arguments"):
        send("start", '{"cents": 1}')
    with pytest.raises(UsageError, match=r'start of trip takes {"cents": int, "cities": .*opt'):
        send("start", '{"cents": "many"}')
    with pytest.raises(UsageError, match="It has: start, cancel, Approve"):
        send("flow.EndWait", '{"number": 2, "result": "\\"forged\\""}')


def test_verify_and_why_name_the_line_at_which_changed_code_differs(log):
    changed, line = ("--app", "tests.views.trips:changed"), line_of('refund("in advance")')
    assert invoke("verify", *APP, data=log).exit_code == 0
    done = CliRunner().invoke(durafold, ["verify", *changed, "--data-dir", str(log)])
    problem = f"comes to the step refund at {line}, where the run came to a wait for Approve"
    assert done.exit_code == 1 and done.stdout.count(problem) == 2  # Once for "large" and "late".
    assert (
        all(key in done.stdout for key in ("large", "late", "stuck")) and "lost" not in done.stdout
    )
    assert problem in explained(log, "large", *changed)["summary"]


def ways(drawn):
    def short(name):
        return name.partition(" (")[0]

    return {
        (short(it.source), how, short(it.target)) for it in drawn.transitions for how in it.events
    }


def test_graph_draws_the_places_at_which_a_flow_waits():
    drawn = diagram(trip)
    assert f"charge ({line_of('await charge')})" in [it.name for it in drawn.stages]
    assert ways(drawn) >= {
        ("new", "started", "receive Approve"),
        ("receive Approve", "timed out", "sleep"),
        ("charge", "returned", "child stay"),
        ("charge", "failed", "failed"),
        ("charge", "cancelled", "refund"),
        ("child stay", "failed", "refund"),
        ("child stay", "returned", "succeeded"),
    }
    assert ("child stay", "failed", "failed") not in ways(drawn) and not drawn.unreached
    with pytest.raises(UsageError, match="--by is not for a flow"):
        diagram(trip, ["phase"])


def test_graph_names_a_step_that_no_run_reached_and_takes_a_start_that_does(monkeypatch):
    monkeypatch.setattr("durafold_projections.flow_graph.PATIENCE", 50)

    @flow
    async def guarded(run: Run, word: str) -> None:
        if word.startswith("sesame"):
            await charge(1)
            run.restart(guarded.start(word))

    assert diagram(guarded).unreached == ["charge"]
    drawn = diagram(guarded, examples=[guarded.start("sesame")])
    assert ("charge", "returned, restarted", "charge") in ways(drawn)


@pytest.mark.thorough
def test_the_demos_scene_kills_a_flow_and_finishes_it(tmp_path, capsys):
    with Stage(tmp_path / "scene") as stage:
        scene.play(stage)
    shown = capsys.readouterr().out
    assert "kill -9" in shown and 'succeeded with "parcel 1"' in shown and "same key" in shown
