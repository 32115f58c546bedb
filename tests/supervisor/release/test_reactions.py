from durafold import Reader, Send, replace
from durafold.kits.cleanup.model import Lease, Resource, Scope, cleanup
from durafold.supervisor.containment.model import scope_of
from durafold.supervisor.process import vocabulary as p
from durafold.supervisor.process.model import process
from durafold.supervisor.release import crash_loops, reactions
from durafold.supervisor.release import vocabulary as v
from durafold.supervisor.release.model import KEY, release
from durafold.testing import given

WEB = p.Policy(role="proxied")
PROBED = replace(WEB, ready=p.Probe("tcp", "target", 1, 1))
CLOCK = p.Policy(role="singleton")
GONE = p.Process(generation=1)
CLOSING = Scope((Lease("1", (Resource("cgroup", "a"),), releasing=True),))


class Log(Reader):
    def __init__(self, events, processes, scopes=None):
        super().__init__(release.name, KEY)
        releases = {KEY: given(release, *events).state}
        self._states = {release.name: releases, process.name: processes, cleanup.name: scopes or {}}
        self.read_all = False

    def get(self, machine, key):
        return self._states.get(machine.name, {}).get(key)

    def states(self, machine):
        self.read_all = True
        return self._states[machine.name]


def running(policy, since=0.0, ready=True):
    child, watcher = p.Child("boot", 1, 0), p.Watcher(1, 1)
    run = p.Run(p.Generation(1, "id"), "spec", child, since, watcher, ready)
    return p.Process("spec", policy, "up", generation=1, run=run)


def crashed(policy):
    return replace(running(policy), run=None, last_exit=p.Exit("error", 3, None, 1.0))


def begun(id, **policies):
    members = tuple(v.Member(name, "spec", policy) for name, policy in policies.items())
    return v.DeployBegun(id, f"/{id}", None, members, (), id, 0.0), v.StageBegun(id, "proxied")


def replaced(**policies):
    first, second = (begun(id, **policies) for id in ("v1", "v2"))
    return *first, v.ReleaseActivated("v1"), *second, v.ReleaseActivated("v2")


def reported(report):
    return [Send(release, KEY, report)]


def test_a_stage_waits_for_every_replica_and_reads_no_other_process_meanwhile():
    replicas = {f"web:v1#{number}": running(WEB, since=number) for number in range(4)}
    log = Log(begun("v1", web=WEB), replicas | {"web:v1#3": running(WEB, ready=False)})
    assert reactions.await_stage(v.AwaitStage("v1", "proxied"), log) is None
    assert not log.read_all
    ready = reactions.await_stage(
        v.AwaitStage("v1", "proxied"), Log(begun("v1", web=WEB), replicas)
    )
    assert ready == reported(v.NoteStageReady("v1", "proxied", (0, 1, 2, 3)))


def test_a_process_that_passed_its_probe_needs_no_probation():
    log = Log(begun("v1", web=PROBED), {"web:v1": running(PROBED)})
    ready = reactions.await_stage(v.AwaitStage("v1", "proxied"), log)
    assert ready == reported(v.NoteStageReady("v1", "proxied"))


def test_only_a_failure_ends_a_probation_early():
    effect, events = v.AwaitStage("v1", "proxied", on_probation=True), begun("v1", web=WEB)
    assert reactions.await_stage(effect, Log(events, {"web:v1": running(WEB)})) is None
    failure = v.Failure("exited", "web:v1", 1, crashed(WEB).last_exit)
    for policy in (WEB, PROBED):
        answer = reactions.await_stage(effect, Log(events, {"web:v1": crashed(policy)}))
        assert answer == reported(v.NoteFailure("v1", failure, probed=policy is PROBED))


def test_a_stage_fails_when_a_service_far_behind_it_is_stopped():
    def waiting(policy, after):
        return p.Process("spec", replace(policy, after=(after,)), "up", start_owed=True)

    processes = {"web:v1": waiting(WEB, "cache"), "cache": waiting(p.Policy(), "db")}
    log = Log(begun("v1", web=WEB), processes | {"db#0": p.Process("spec", wanted="stopped")})
    [send] = reactions.await_stage(v.AwaitStage("v1", "proxied"), log)
    assert send.command.failure.what == "comes after db#0, which is stopped"


def test_a_long_stop_is_awaited_without_reading_other_processes():
    for reaction, effect in [
        (reactions.await_singletons, v.AwaitSingletons("v2")),
        (reactions.await_clients, v.AwaitClients("v1")),
        (reactions.await_stopped, v.AwaitStopped("v1")),
    ]:
        log = Log(replaced(clock=CLOCK), {"clock:v1": replace(running(CLOCK), spec=None)})
        assert reaction(effect, log) is None and not log.read_all
        assert reaction(effect, Log(replaced(clock=CLOCK), {"clock:v1": GONE}))


def test_a_process_that_is_no_longer_a_member_is_awaited_too():
    log = Log(replaced(clock=CLOCK), {"former:v1": replace(running(CLOCK), spec=None)})
    assert reactions.await_singletons(v.AwaitSingletons("v2"), log) is None
    assert reactions.await_clients(v.AwaitClients("v1"), log) is None
    assert reactions.await_stopped(v.AwaitStopped("v1"), log) is None


def test_a_cgroup_that_has_not_closed_holds_up_the_next_singleton_and_the_stop():
    processes, scopes = {"clock:v1": replace(GONE, policy=CLOCK)}, {scope_of("clock:v1"): CLOSING}
    log = Log(replaced(clock=CLOCK), processes, scopes)
    assert reactions.await_singletons(v.AwaitSingletons("v2"), log) is None
    assert reactions.await_stopped(v.AwaitStopped("v1"), log) is None


def test_a_rollback_that_comes_while_connections_are_cut_keeps_its_processes():
    drained = (*replaced(web=WEB), v.ReleaseDrained("v1", False))
    processes = {"web:v1": running(WEB)}
    stop = Send(process, "web:v1", p.Stop("removed"))
    assert stop in reactions.dismiss(v.Dismiss("v1"), Log(drained, processes))
    back = Log((*drained, v.RollbackBegun("v1", "r", 0.0)), processes)
    assert reactions.dismiss(v.Dismiss("v1"), back) == []


def test_a_worker_that_renews_itself_and_a_failing_task_are_no_crashes():
    def crash(policy=WEB, kind="error", cause=None, at=5.0, **fields):
        exit = p.Exit(kind, int(kind == "error"), None, at, cause)
        state = replace(crashed(policy), last_exit=exit, restart_at=9.0, automatic=True, **fields)
        return crash_loops.next_crash(v.Watch(1.0, 300.0), {"web:v1": state}, "v1")

    assert crash() and not crash().decisive and crash(short_runs=3).decisive
    assert crash(kind="clean", short_runs=1) and not crash(kind="clean")
    assert crash(kind="requested", cause=p.Cause("not_live", ""))
    assert not crash(kind="requested", cause=p.Cause("memory", ""))
    assert not (crash(replace(WEB, task=True)) or crash(at=0.5) or crash(at=301.0))
