from durafold import Timer, replace
from durafold.supervisor.release import vocabulary as v
from durafold.supervisor.release.model import failed_deploy, is_superseded, pending, release
from durafold.testing import given

INITIAL = (v.ConfigFolderUsed("/app", (), 0.0), v.ReleaseStaffed("initial"))


def deploy(id, request=None, path=None, revision=None):
    return v.Deploy(request or id, id, path or f"/{id}", revision, ())


def begun(id):
    return v.DeployBegun(id, f"/{id}", None, (), (), id, 0.0, means="deploy")


def deployed(id):
    return begun(id), v.ReleaseActivated(id), v.TrafficSwitched(id), v.ReleaseStaffed(id)


def test_a_second_deploy_is_refused_until_the_first_has_switched():
    given(release, *INITIAL, begun("v1")).when(deploy("v2")).then_refused("busy")
    switching = (*INITIAL, begun("v1"), v.ReleaseActivated("v1"))
    given(release, *switching).when(v.RollBack("r")).then_refused("busy")
    second = replace(begun("v2"), superseded=("initial", "v1"))
    given(release, *switching, v.TrafficSwitched("v1")).when(deploy("v2"), now=0).then(second)


def test_a_request_that_is_sent_again_does_nothing_even_if_it_failed():
    failed = v.DeployFailed("v1", v.Failure("exited"))
    given(release, *INITIAL, begun("v1"), failed).when(deploy("v1")).then()
    back = (v.RollbackBegun("initial", "r", 0.0), v.ReleaseActivated("initial"))
    given(release, *INITIAL, *deployed("v1"), *back).when(v.RollBack("r")).then()


def test_an_id_that_has_served_stays_with_its_folder_and_revision():
    for other in (deploy("v1", "r", path="/else"), deploy("v1", "r", revision="abc")):
        given(release, *deployed("v1")).when(other).then_refused("release_id_taken")


def test_the_old_release_is_left_alone_until_the_traffic_has_switched():
    ready = given(release, *INITIAL, begun("v1"), v.StageBegun("v1", "proxied"))
    switching = ready.when(v.NoteStageReady("v1", "proxied")).then(v.ReleaseActivated("v1"))
    switching.then_pending(v.Switch("v1"), v.Staff("v1", True))
    switching.when(v.NoteQuieted("initial")).then()


def test_the_drain_deadline_counts_from_the_switch_and_a_rollback_lifts_it():
    quieted = given(release, *INITIAL, *deployed("v1")).when(v.NoteQuieted("initial"), now=5)
    draining = quieted.then(v.ReleaseQuieted("initial", 65))
    draining.then_pending(v.AwaitDrained("initial"), Timer(65, v.EndDrain("initial")))
    back = draining.when(v.RollBack("r"), now=6).then(
        v.RollbackBegun("initial", "r", 6, ("initial",), "rollback")
    )
    back.then_pending(v.AwaitStage("initial", "services")).when(v.EndDrain("initial")).then()


def test_the_configs_folder_is_a_release_only_until_the_first_deploy():
    given(release, *INITIAL, *deployed("v1")).when(v.UseConfigFolder("/moved", ())).then()


def test_a_pruned_id_that_is_deployed_again_keeps_its_output():
    gone = (v.ReleaseStopped("v1", 0.0), v.ReleasePruned("v1"))
    pruned = given(release, *deployed("v1"), *deployed("v2"), *gone).then_pending(v.Discard("v1"))
    again = replace(begun("v1"), request="r", superseded=("v2",))
    pruned.when(deploy("v1", "r"), now=0).then(again).then_pending(v.AwaitStage("v1", "services"))


def test_a_release_is_superseded_also_by_a_deploy_whose_event_does_not_say_so():
    history = given(release, *deployed("v1"), *deployed("v2"))
    back = history.when(v.RollBack("r"), now=0).then(
        v.RollbackBegun("v1", "r", 0, ("v1",), "rollback")
    )
    assert [is_superseded(back.state, it) for it in back.state.releases] == [False, True]


def in_the_last_stage():
    return given(release, *INITIAL, begun("v1"), v.StageBegun("v1", "proxied"))


def test_a_process_without_a_probe_has_to_last_half_a_second_and_is_then_looked_at_again():
    ready = v.NoteStageReady("v1", "proxied", started=(1.0, 10.0, 9.75))
    young = in_the_last_stage().when(ready, now=10.125).then(v.ProbationBegun("v1", 10.5))
    young.then_pending(v.AwaitStage("v1", "proxied", True), v.AwaitProbation("v1", 10.5))
    young.when(ready, now=11).then()
    over = young.when(v.EndProbation("v1"), now=10.5).then(v.ProbationEnded("v1"))
    over.then_pending(v.AwaitStage("v1", "proxied")).when(v.EndProbation("v1")).then()
    over.when(ready, now=10.5).then(v.ReleaseActivated("v1"))


def test_a_clock_that_was_set_back_does_not_hold_up_a_deploy():
    ready = v.NoteStageReady("v1", "proxied", started=(3600.0,))
    looking = in_the_last_stage().when(ready, now=10).then(v.ProbationBegun("v1", 10))
    seen = looking.when(v.EndProbation("v1"), now=10).then(v.ProbationEnded("v1"))
    seen.when(ready, now=10).then(v.ReleaseActivated("v1"))


def test_a_process_that_is_old_only_by_the_log_is_looked_at_before_its_release_goes_live():
    ready = v.NoteStageReady("v1", "proxied", started=(1.0,))
    looking = in_the_last_stage().when(ready, now=10).then(v.ProbationBegun("v1", 10))
    looking.then_pending(v.AwaitStage("v1", "proxied", True), v.AwaitProbation("v1", 10))


def test_a_failed_deploy_records_the_last_probe_and_down_does_not_hide_the_failure():
    failure = v.Failure("exited", "web:v1", 1)
    seen = in_the_last_stage().when(v.NoteFailure("v1", failure, probed=True))
    seen = seen.then(v.FailureSeen("v1", failure)).then_pending(v.ReadLastProbe("v1", "web:v1"))
    seen.when(v.NoteStageReady("v1", "proxied")).then()
    probed = v.DeployFailed("v1", replace(failure, probe="HTTP 503"))
    seen.when(v.NoteLastProbe("v1", "HTTP 503")).then(probed)
    seen.when(v.Halt()).then(v.DeployFailed("v1", failure), v.ReleasesHalted())


def watched():
    watch, rules = v.Watch(0.0, 300.0), v.RulesChanged(v.Rules(rollback_within=300.0))
    second = begun("v2"), v.ReleaseActivated("v2", watch), *deployed("v2")[2:]
    return given(release, rules, *deployed("v1"), v.ReleaseStaffed("v1"), *second)


def crash(generation, key="web:v2"):
    return v.Failure("exited", key, generation)


def test_only_three_crashes_of_one_process_within_the_time_are_a_crash_loop():
    history = watched()
    for failure in (crash(1), crash(1, "other:v2"), crash(2)):
        history = history.when(v.NoteCrash("v2", failure)).then(v.CrashSeen("v2", failure))
    third = v.NoteCrash("v2", crash(3))
    history.when(third, now=299).then(v.CrashLoopSeen("v2", crash(3), 299))
    history.when(v.EndWatch("v2"), now=300).then(v.WatchEnded("v2")).when(third).then()


def test_an_automatic_rollback_that_down_cuts_short_begins_again_after_up():
    looping = watched().when(v.NoteCrash("v2", crash(1), decisive=True), now=1)
    looping = looping.then(v.CrashLoopSeen("v2", crash(1), 1))
    back = v.RollbackBegun("v1", "automatic 2.0", 2, ("v1",), "automatic")
    going = looping.when(v.NoteFallback("v2", None), now=2.0).then(back)
    why = v.Failure("the supervisor was told to go down")
    down = going.when(v.Halt(), now=3).then(v.DeployFailed("v1", why), v.ReleasesHalted())
    assert v.CheckFallback("v2") not in pending(down.state)
    up = down.when(v.Resume(), now=4).then(v.ReleasesResumed())
    assert v.CheckFallback("v2") in pending(up.state) and failed_deploy(up.state).id == "v2"
