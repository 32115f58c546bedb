"""What counts as trouble, and as its end."""

import pytest

from durafold import Reader, replace
from durafold.supervisor.alert import vocabulary as v
from durafold.supervisor.alert.model import alert
from durafold.supervisor.alert.reactions import await_change
from durafold.supervisor.instance import state as instances
from durafold.supervisor.instance.model import instance
from durafold.supervisor.process.model import process
from durafold.supervisor.process.state import Child, Exit, Generation, Policy, Process, Run, Timing
from durafold.supervisor.release.model import KEY, release
from durafold.supervisor.release.vocabulary import CrashLoop, Failure, Member, Release, Releases
from durafold.supervisor.schedule import model as schedules
from durafold.supervisor.schedule.model import schedule
from durafold.testing import given


class Log(Reader):
    """Other machines' states, which a test sets, and a real alert that reacts to them."""

    def __init__(self):
        super().__init__("alert", "ops")
        self.scenario = given(alert, v.AlertConfigured(v.KINDS), key="ops")
        self.tables = {process: {}, release: {}, instance: {}, schedule: {}}
        self.now = 1000.0

    def get(self, machine, key):
        return self.scenario.state if machine is alert else self.tables[machine].get(key)

    def states(self, machine):
        return self.tables[machine]

    def show(self, machine, states):
        """Returns the incidents that are not over."""
        self.tables[machine] = states
        for kind in ("crash_loop", "task", "deploy", "replication"):
            for _ in range(20):
                if (report := await_change(v.AwaitChange(kind, 0), self)) is None:
                    break
                self.scenario = self.scenario.when(report, now=self.now)
            assert report is None, "the reaction does not come to rest"
        return {it.name: it.stage for it in self.scenario.state.incidents if it.stage != "over"}

    def releases(self, *records):
        active = next((it.id for it in records if it.phase == "active"), None)
        return self.show(release, {KEY: Releases(records, active, staffed=True, vacated=True)})

    def incident(self, name):
        return next(it for it in self.scenario.state.incidents if it.name == name)


@pytest.fixture
def log():
    return Log()


RUN = Run(Generation(1, "id"), "spec", Child("realm", 1, 1), ready=True)
UP = Process("spec", wanted="up", generation=1)
TASK = Policy(restart="never", task=True)
NIGHTLY = replace(TASK, schedule=Timing("0 3 * * *", "UTC"))


def ended(code, at=1.0, **fields):
    return replace(UP, last_exit=Exit("error" if code else "clean", code, None, at), **fields)


def crashed(short_runs, at=1.0):
    return ended(1, at, short_runs=short_runs, restart_at=at + 1, automatic=True)


def running(after=UP):
    return replace(after, run=RUN, restart_at=None)


def record(id, phase="stopped", turn=0, **fields):
    return Release(
        id, "/path", None, (Member("web", "spec", Policy()),), phase, id, 1.0, turn, **fields
    )


def test_three_short_runs_are_a_crash_loop_that_ends_once_every_replica_is_ready(log):
    def replicas(first, others):
        return {"web#0": first, **{f"web#{number}": others for number in range(1, 200)}}

    assert log.show(process, replicas(crashed(2), crashed(2))) == {}
    assert log.show(process, replicas(crashed(3), crashed(3))) == {"web": "failing"}
    assert log.show(process, replicas(crashed(3), running(crashed(3)))) == {"web": "failing"}
    assert log.show(process, replicas(running(crashed(3)), running())) == {"web": "calming"}
    assert log.incident("web").until == log.now + Policy().backoff.reset_after
    assert log.show(process, replicas(crashed(4), running())) == {"web": "failing"}


def test_one_crash_after_a_long_run_is_no_loop_whatever_came_before_that_run(log):
    clearing = replace(crashed(7), restart_at=None, run=replace(RUN, over=True, ready=False))
    assert log.show(process, {"web": clearing}) == {}
    assert log.show(process, {"web": crashed(0)}) == {}


@pytest.mark.parametrize(("apart", "found"), [(1, {}), (40, {"web": "calming"}), (400, {})])
def test_three_crashes_in_ten_minutes_are_a_loop_though_no_run_was_short(log, apart, found):
    for number in range(3):
        open_now = log.show(process, {f"web#{number}": running(crashed(0, number * apart))})
    assert open_now == found
    assert not found or log.incident("web").calm == 80


@pytest.mark.parametrize(
    "state",
    [
        ended(2, policy=Policy(restart="never")),
        ended(2, gave_up=True, short_runs=1),
        replace(UP, gave_up=True, spawn_error="there is no such program"),
    ],
)
def test_a_service_that_is_not_restarted_after_a_failure_is_trouble(log, state):
    assert log.show(process, {"web": state}) == {"web": "failing"}
    assert log.incident("web").trouble.summary.startswith("web is down for good: it ")


def test_down_is_no_recovery_and_a_stop_or_a_removal_is_told_as_such(log):
    log.show(process, {"a": crashed(3), "b": crashed(3), "c": crashed(3)})
    down = ended(1, wanted="down")
    states = {"a": down, "b": replace(down, wanted="stopped"), "c": replace(down, spec=None)}
    assert log.show(process, states) == {"a": "failing", "b": "calming", "c": "calming"}
    assert [log.incident(it).outcome for it in "bc"] == ["was stopped", "is no longer run"]


def test_jobs_and_releases_that_are_not_active_are_left_to_others(log):
    log.releases(record("v1", "active", 1), record("v2", "starting"))
    failed = ended(1, policy=TASK)
    states = {
        "job@a": failed,
        "migrate:v2": failed,
        "web:v2": crashed(3),
        "litestream@a": crashed(3),
    }
    assert log.show(process, states) == {}


def test_a_crash_loop_that_another_release_mends_is_recovered(log):
    log.releases(record("v1", "active", 1))
    assert log.show(process, {"web:v1": crashed(3), "web:v2": running()}) == {"web": "failing"}
    assert log.releases(record("v1", "draining", 1), record("v2", "active", 2)) == {
        "web": "calming"
    }


def test_a_failed_task_has_recovered_only_once_it_has_succeeded(log):
    failed = ended(1, policy=TASK)
    assert log.show(process, {"backup": failed}) == {"backup": "failing"}
    assert log.show(process, {"backup": running(failed)}) == {"backup": "failing"}
    assert log.show(process, {"backup": ended(0, policy=TASK)}) == {}
    assert (log.incident("backup").kind, log.incident("backup").outcome) == (
        "task",
        "has succeeded",
    )


def test_a_task_that_is_retried_has_not_failed_until_it_keeps_failing(log):
    policy = Policy(restart="on-failure", task=True)
    assert log.show(process, {"sync": replace(crashed(1), policy=policy)}) == {}
    assert log.show(process, {"sync": replace(crashed(3), policy=policy)}) == {"sync": "failing"}


def last_run(outcome, at=1.0, is_running=False):
    run = schedules.Run(1, None, at, "sweep:v1#1", 1, 1, outcome, "exited with code 1", None, at)
    return {"sweep": schedules.Schedule(last=run, running=(run,) * is_running)}


def test_a_scheduled_task_stands_by_its_last_run_wherever_that_was(log):
    log.show(process, {"sweep": Process("spec", NIGHTLY)})
    assert log.show(schedule, last_run("failed", is_running=True)) == {"sweep": "failing"}
    assert log.incident("sweep").trouble.key == "sweep:v1#1"
    assert log.show(schedule, last_run("stopped")) == {"sweep": "failing"}
    assert log.show(schedule, last_run("succeeded")) == {}


def test_stopping_a_scheduled_task_ends_its_incident_and_only_a_new_failure_begins_another(log):
    log.show(process, {"sweep": Process("spec", NIGHTLY)})
    failed = last_run("failed", log.now - 1)
    assert log.show(schedule, failed) == {"sweep": "failing"}
    assert log.show(schedule, {"sweep": replace(failed["sweep"], phase="down")}) != {}
    assert log.show(schedule, {"sweep": replace(failed["sweep"], phase="paused")}) == {}
    assert log.incident("sweep").outcome == "was stopped"
    assert log.show(schedule, failed) == {}

    for _ in range(2):  # Its alert, and its recovery notice.
        log.scenario = log.scenario.when(v.Flush(), now=log.now)
        log.scenario = log.scenario.when(v.NoteDelivered(log.scenario.state.outbox[0].id))
    log.now += 86400
    other = {"sweep": Process("spec", NIGHTLY), "other": ended(1, policy=TASK)}
    assert log.show(process, other) == {"other": "failing"}
    assert "sweep" in log.show(schedule, last_run("failed", log.now))
    assert log.incident("sweep").relapses == 0


def test_a_scheduled_run_that_is_retried_for_ever_is_not_mended_by_the_one_before(log):
    log.show(schedule, last_run("succeeded", is_running=True))
    looping = replace(crashed(3), policy=replace(NIGHTLY, restart="on-failure"))
    assert log.show(process, {"sweep": looping}) == {"sweep": "failing"}
    assert log.show(process, {"sweep": running(looping)}) == {"sweep": "failing"}
    assert log.show(schedule, last_run("succeeded", log.now + 1, is_running=True)) == {}


def test_each_failed_deploy_stands_until_a_later_one_is_live(log):
    v1, failure = record("v1", "active", 1), Failure("exited", "web:v2")
    v2, v3 = record("v2", failure=failure), record("v3", failure=failure)
    assert log.releases(v1, v2) == {"v2": "failing"}
    assert log.releases(v1, v2, v3) == {"v2": "failing", "v3": "failing"}
    assert len(log.releases(v1, v2, record("v3", "starting"))) == 2
    assert len(log.releases(v1, v3)) == 2  # A pruned record is no recovery.
    assert log.releases(record("v1", "draining", 1), v2, record("v3", "active", 2)) == {}
    assert log.incident("v2").outcome == "had failed, and v3 has been deployed since"


def test_an_automatic_rollback_is_a_failed_deploy_and_no_recovery(log):
    long_ago = record("v0", failure=Failure("exited"))
    bad = record("v2", turn=2, crash_loop=CrashLoop(Failure("exited", "web:v2"), 1.0, "v1"))
    back = record("v1", "active", 3, means="automatic")
    assert log.releases(long_ago, bad, back) == {"v2": "failing"}
    assert log.releases(bad, replace(back, phase="draining"), record("v3", "active", 4)) == {}


def test_replication_is_trouble_for_each_host_whose_replica_may_lack_writes(log):
    well = instances.Instance(instances.Setup("spec"))
    trouble = instances.Trouble(instances.Failure(instances.LAGGING, "writes are waiting"), 1.0)
    hosts = {f"{number}.test": replace(well, trouble=trouble) for number in range(450)}
    assert len(log.show(instance, hosts | {"well.test": well})) == 450
    assert log.incident("7.test").trouble.summary == (
        "the replication of 7.test lags: writes are waiting"
    )
    assert log.show(instance, dict.fromkeys(hosts, well)) == {}
