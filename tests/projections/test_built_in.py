import pytest

from durafold import AttemptFailed, projections
from durafold.blocking import open_engine
from durafold.kits.box import vocabulary as box_words
from durafold.kits.box.model import box
from durafold.kits.cleanup.model import Hold, NoteFailure, Release, Resource, cleanup
from durafold.projections import InFile, project
from durafold.projections.built_in import BUILT_IN
from durafold.supervisor.builtin import MACHINES
from durafold.supervisor.owner import model as owner_words
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import process
from durafold.supervisor.release import vocabulary as releases
from durafold.supervisor.release.model import KEY, release
from durafold_projections.history.changes import as_data, compare
from tests.support.machines import Arm, Want, Work, alarm, task
from tests.support.programs import eventually
from tests.support.viewing import call, objects

EVERY = [*MACHINES, task, alarm]
FOLDER = Resource("directory", "/srv/scratch")


def work(effect: Work, attempt):
    raise AttemptFailed("the quota is spent", park=True)


def populate(data):
    with open_engine(data, EVERY, handlers=[work]) as engine:
        engine.send(owner_words.owner, "supervisor", owner_words.Claim(40, "boot", False))
        for name in ("web", "job", "gone"):
            engine.send(process, name, v.Declare("spec", v.Policy(restart="never"), "boot"))
            engine.send(process, name, v.NoteStarted(1, v.Child("boot", 41, 1), 0, v.Watcher(1, 9)))
        engine.send(process, "gone", v.Stop("removed"))
        for name in ("job", "gone"):
            engine.send(process, name, v.NoteExited(1, 3, at=1.0))
            engine.send(process, name, v.NoteCleared(1))
        engine.send(release, KEY, releases.Deploy("first", "v1", "/srv/v1", "abc", ()))
        engine.send(
            release, KEY, releases.NoteFailure("v1", releases.Failure("timed out", "web:v1"))
        )
        engine.send(process, "web:v1#0", v.Declare("spec", v.Policy(), "boot"))
        engine.send(box, "ada", box_words.Adopt("bx_1", "account"))
        engine.send(cleanup, "site", Hold("build", (FOLDER,)))
        engine.send(cleanup, "site", Release("build"))
        engine.send(cleanup, "site", NoteFailure("build", FOLDER, "it is busy"))
        engine.send(alarm, "bell", Arm(3600))
        engine.send(task, "t", Want())
        eventually(lambda: any(it.parked for it in engine.pending_effects()))
    return data


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return populate(tmp_path_factory.mktemp("built-in") / "data")


def test_processes_has_those_that_are_declared_or_running(data):
    rows = project(projections.processes, data)
    assert [(name, it.state, it.pid, it.exit) for name, it in rows.items()] == [
        ("job", "exited", None, 3),
        ("web", "running", 41, None),
        ("web:v1#0", "starting", None, None),
    ]
    assert rows["web:v1#0"].release == "v1"


def test_releases_has_each_release_with_its_state_and_its_failure(data):
    (begun,) = objects(data, "tail", "--type", "DeployBegun")
    early = project(projections.releases, data, until=begun["seq"])["v1"]
    assert (early.state, early.path, early.revision) == ("starting", "/srv/v1", "abc")
    assert project(projections.releases, data)["v1"].error == "web timed out"


def test_owners_boxes_and_cleanups_show_their_machines(data):
    (owner,) = project(projections.owners, data).values()
    assert (owner.state, owner.epoch, owner.pid) == ("up", 1, 40)
    assert project(projections.boxes, data)["ada"].box_id == "bx_1"
    lease = project(projections.cleanups, data)["site build"]
    assert (lease.state, lease.resources, lease.error) == (
        *("releasing", ("directory /srv/scratch",), "it is busy"),
    )


def test_effects_and_timers_cover_machines_whose_code_is_not_given(data):
    effects = {it.effect: it for it in project(projections.effects, data).values()}
    assert (effects["Work"].parked, effects["Work"].error) == (True, "the quota is spent")
    assert "Watch" in effects and "Timer" not in effects
    (timer,) = project(projections.timers, data).values()
    assert (timer.machine, timer.key, timer.command) == ("alarm", "bell", "Ring")


def test_each_is_the_same_resumed_from_a_file_or_after_compaction(tmp_path):
    data = populate(tmp_path / "data")
    wanted = {name: dict(project(it, data)) for name, it in BUILT_IN.items()}
    for name, it in BUILT_IN.items():
        assert getattr(projections, name) is it
        project(it, data, InFile(tmp_path / name), until=12)
        assert project(it, data, InFile(tmp_path / name)) == wanted[name]
    with open_engine(data, EVERY) as engine:
        engine.compact()
    assert {name: dict(project(it, data)) for name, it in BUILT_IN.items()} == wanted


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_changes_that_tail_prints_are_those_between_the_results(data, name):
    last = objects(data, "tail", "-n", 1)[0]["seq"]
    results = [as_data(project(BUILT_IN[name], data, until=seq)) for seq in range(last + 1)]
    wanted = {
        seq: changes
        for seq in range(1, last + 1)
        if (changes := as_data(list(compare(results[seq - 1], results[seq]))))
    }
    printed = {it["seq"]: it["changes"] for it in objects(data, "tail", "--projection", name)}
    assert printed == wanted and printed


def test_replay_prints_a_projection_as_a_table(data):
    assert call(data, "replay", "--projection", "processes").out.splitlines()[1:] == [
        "NAME      STATE     PID  GENERATION  RELEASE  PORT  EXIT",
        "job       exited    -    1           -        -     3",
        "web       running   41   1           -        -     -",
        "web:v1#0  starting  -    1           v1       -     -",
    ]
    assert call(data, "replay", "--projection", "timers", "--at", 0).out.endswith("(empty)\n")
    (result,) = objects(data, "replay", "--projection", "owners")
    assert result["supervisor"]["pid"] == 40


def test_until_knows_the_phase_of_a_process(data):
    said = call(data, "replay", "--until", "phase=exited", "--machine", "process", "--check")
    assert "GenerationEnded" in said.out and "the invariants of process hold" in said.err
