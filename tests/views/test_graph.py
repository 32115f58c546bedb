"""`durafold graph`, and the diagrams in the docs."""

import json
import subprocess
from typing import Literal

import pytest

from durafold import Command, Event, LimitExceeded, Machine, State, UsageError
from durafold.log.reading import open_source
from durafold.testing import survey
from durafold_projections.history.replay import History, built_in
from durafold_projections.history.stages import stage_of
from tests.docs import diagrams
from tests.support.programs import DURAFOLD, ENVIRONMENT
from tests.views.support import APP, SHOP, invoke

HERE = "tests.views.test_graph"
ODD = 'a"; --> <b>%%\n\x1b direction LR'


class Safe(State):
    door: Literal["shut", ODD] = "shut"


class Dial(Command):
    code: str


class Opened(Event, name="Opened: <i>"):
    pass


def decide(state, command: Dial, ctx):
    return [Opened()] if command.code == "sesame" else []


def evolve(state, event: Opened):
    return Safe(ODD)


safe = Machine("safe", Safe, decide, evolve)
CODES = [Dial("sesame")]


@pytest.fixture(autouse=True)
def impatient(request, monkeypatch):
    if "built_in" not in request.node.name:
        monkeypatch.setattr(survey, "PATIENCE", 500)


def drawn(*arguments):
    return json.loads(invoke("graph", *arguments, "--json").stdout)


def ways(diagram):
    return {(it["from"], it["to"]): it["events"] for it in diagram["transitions"]}


def test_a_users_machine_is_drawn_from_its_code_alone():
    assert invoke("graph", "order", *APP).stdout.splitlines() == [
        "stateDiagram-v2",
        '    state "new" as s0',
        '    state "charging" as s1',
        "    s1 : Charge",
        '    state "shipping" as s2',
        "    s2 : Ship",
        '    state "done" as s3',
        "    [*] --> s0",
        "    s0 --> s1 : Placed",
        "    s1 --> s2 : Charged",
        "    s2 --> s3 : Shipped",
        "    s3 --> s1 : Placed",
    ]


def test_a_machine_without_a_phase_is_drawn_by_what_is_set_or_pending():
    assert ways(drawn("alarm", *APP))["due", "idle"] == ["Armed", "Rang"]
    assert ways(drawn("task", *APP))["Work", "idle"] == ["Dropped", "Finished"]
    assert "    s0 --> s0 : Written" in invoke("graph", "journal", *APP).stdout
    assert "s0 --> s0" not in invoke("graph", "journal", "--no-loops", *APP).stdout


def test_stages_can_be_told_apart_by_any_field():
    assert [it["name"] for it in drawn("task", "--by", "done", *APP)["stages"]] == ["idle", "done"]
    with pytest.raises(UsageError, match="choose from wanted, done, pending"):
        drawn("task", "--by", "dome", *APP)
    with pytest.raises(LimitExceeded, match="more than 60 stages"):
        drawn("order", "--by", "rounds", *APP)


def test_events_that_no_guess_leads_to_are_named_until_commands_are_given():
    done = invoke("graph", "safe", "--app", f"{HERE}:safe")
    assert "%% not reached: Opened" in done.stdout and "--commands" in done.stderr
    assert drawn("safe", "--app", f"{HERE}:safe", "--commands", f"{HERE}:CODES")["unreached"] == []
    with pytest.raises(UsageError, match="is not a command of order"):
        drawn("order", "--commands", f"{HERE}:CODES", *APP)
    with pytest.raises(UsageError, match="give yours with --app"):
        drawn("safe")


def test_the_only_machine_of_app_need_not_be_named():
    assert drawn("--app", f"{HERE}:safe")["machine"] == "safe"
    with pytest.raises(UsageError, match="name a machine: choose from"):
        drawn(*APP)


def test_names_stay_text_in_mermaid():
    text = invoke("graph", "safe", "--app", f"{HERE}:safe", "--commands", f"{HERE}:CODES").stdout
    assert text.splitlines()[2] == (
        '    state "a#34;#59; --#62; #60;b#62;#37;#37;#92;n#92;x1b #100;irection LR" as s1'
    )
    assert text.splitlines()[4] == "    s0 --> s1 : Opened#58; #60;i#62;"


def test_graph_needs_no_trio_no_config_and_no_log(tmp_path):
    code = "import sys; sys.modules['trio'] = None; " + DURAFOLD[-1]
    argv = [*DURAFOLD[:-1], code, "graph", "box-id"]
    done = subprocess.run(argv, capture_output=True, env=ENVIRONMENT, cwd=tmp_path, check=True)
    assert done.stdout.startswith(b"stateDiagram-v2") and not list(tmp_path.iterdir())


@pytest.mark.thorough
def test_the_built_in_diagrams_are_current_and_have_all_that_a_real_log_has():
    found = diagrams.survey_all()
    assert diagrams.PAGE.read_text() == diagrams.page(found), f"run `{diagrams.COMMAND}`"
    assert {it.machine: it.unreached for it in found if it.unreached} == {}
    for it in found:
        shown = {name.partition("(")[0] for stage in it.stages for name in stage.effects}
        assert shown == {cls.__stored_name__ for cls in built_in(it.machine).effects}, it.machine
    known = {(it.machine, way.source, way.target) for it in found for way in it.transitions}
    steps = [it for it in History(open_source(SHOP), []).steps() if it.entry.command]
    before = None
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        before = before or step.before
        if following is None or not following.entry.continues(step.entry):
            stage = stage_of(step.machine)
            source, target, before = stage(before), stage(step.after), None
            assert source == target or (step.machine.name, source, target) in known
