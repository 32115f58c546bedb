from functools import reduce

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durafold import Context, Refused, Timer
from durafold.supervisor.process import vocabulary as v
from durafold.supervisor.process.model import decide, evolve, pending, phase, process
from durafold.supervisor.process.state import stage

CHILD = v.Child("boot", 41, 1000)
WATCHER = v.Watcher(1, 40)


class Story:
    """One instance, and a clock."""

    def __init__(self, **policy):
        self.state, self.now, self.policy = v.Process(), 0.0, v.Policy(**policy)
        self.up()

    def send(self, command):
        events = decide(self.state, command, Context("web", self.now, lambda: "id"))
        self.state = reduce(evolve, events, self.state)
        assert [check for check in process.invariants if not check(self.state)] == []
        return events

    def up(self, spec="spec", realm="boot"):
        return self.send(v.Declare(spec, self.policy, realm))

    def start(self):
        self.send(v.NoteStarted(self.state.generation, CHILD, self.now, WATCHER))
        return self

    def end(self, code=1, after=0.0):
        self.now += after
        self.send(v.NoteExited(self.state.generation, code, at=self.now))
        return self.send(v.NoteCleared(self.state.generation))

    @property
    def owed(self):
        return [type(effect) for effect in pending(self.state)]


def test_backoff_grows_to_its_cap_and_resets_after_stable_uptime():
    story = Story(backoff=v.Backoff(delay=1, factor=3, max_delay=10, reset_after=60))
    delays = []
    for uptime in (0, 0, 0, 59, 60, 0, 0):
        delays.append(story.start().end(after=uptime)[-1].delay)
        [timer] = pending(story.state)
        assert timer.at == story.now + delays[-1]
        story.send(timer.command)
    assert delays == [1, 3, 9, 10, 1, 1, 3]


@pytest.mark.parametrize(
    ("rule", "phases"),
    [
        ("always", ["backoff", "backoff", "backoff"]),
        ("on-failure", ["exited", "backoff", "backoff"]),
        ("never", ["exited", "exited", "exited"]),
    ],
)
def test_the_restart_rule_judges_clean_failed_and_unknown_exits(rule, phases):
    for code, wanted in zip((0, 1, None), phases, strict=True):
        story = Story(restart=rule).start()
        story.end(code)
        assert phase(story.state) == wanted


def test_a_timer_that_fires_after_a_stop_starts_nothing():
    story = Story().start()
    story.end()
    [timer] = pending(story.state)
    story.send(v.Stop())
    assert (story.owed, story.send(timer.command)) == ([], [])


def test_start_cuts_a_backoff_short():
    story = Story().start()
    story.end()
    story.send(v.Start())
    assert (story.owed, story.state.generation, story.state.short_runs) == ([v.Spawn], 2, 0)


def test_a_stop_during_the_spawn_waits_to_learn_whether_there_is_a_child():
    spawned, unspawned = Story(), Story()
    for story in (spawned, unspawned):
        story.send(v.Stop())
        assert story.owed == [v.FindChild]
    assert spawned.start().owed == [v.Watch, v.SignalTop]
    assert not spawned.state.run.ready
    assert unspawned.send(v.NoteNotStarted(1, None)) == [v.SpawnAbandoned(1)]


def test_the_stop_timeout_counts_from_the_signal():
    story = Story(stop_timeout=5).start()
    story.send(v.Stop())
    story.now = 100
    assert story.send(v.Escalate(1)) == []
    story.send(v.NoteSignalled(1, "SIGTERM", 1))
    assert pending(story.state)[-1] == Timer(105, v.Escalate(1))
    story.send(v.Escalate(1))
    assert pending(story.state)[1].signal == "SIGKILL"


def test_a_start_during_a_stop_waits_for_the_last_descendant():
    story = Story().start()
    story.send(v.Stop())
    story.send(v.Start())
    story.send(v.NoteExited(1, 0, at=story.now, leftovers=2))
    assert (story.state.generation, story.state.last_exit.kind) == (1, "requested")
    assert story.send(v.NoteCleared(1))[-1] == v.SpawnBegun(2, "id", "spec")


def test_reports_about_an_earlier_generation_are_dropped():
    story = Story().start()
    story.send(v.Restart())
    story.end()
    story.start()
    late = [v.NoteExited(1, 0), v.NoteCleared(1), v.NoteSeen(1, v.Watcher(2, 9)), v.Escalate(1)]
    assert [story.send(report) for report in late] == [[]] * 4


def test_a_life_goes_through_the_named_stages_and_a_repeated_report_changes_none():
    hooks, probe = (v.Hook("drain", "", 1),), v.Probe("tcp", "", 1, 1)
    story = Story(after=("db",), has_dependents=True, ready=probe, hooks=hooks)
    life = [
        (v.NoteDependenciesMet(0), "spawning", None),
        (v.NoteStarted(1, CHILD, 0, WATCHER), "starting", None),
        (v.NoteReady(1), "ready", None),
        (v.Stop(), "stopping", "dependents"),
        (v.NoteDependentsGone(1, requests_left=True), "stopping", "requests"),
        (v.NoteDependentsGone(1), "stopping", "hook"),
        (v.NoteHookEnded(1, "drain", None), "stopping", "signal"),
        (v.NoteSignalled(1, "SIGTERM", 1), "stopping", "descendants"),
        (v.Escalate(1), "stopping", "signal"),
        (v.NoteSignalled(1, "SIGKILL", 1), "stopping", "killed"),
        (v.NoteExited(1, signal="SIGKILL", at=0), "clearing", "killed"),
        (v.NoteCleared(1), "stopped", None),
    ]
    assert stage(story.state) == "waiting"
    for command, *wanted in life:
        assert story.send(command) and not story.send(command)
        stopping = story.state.run and story.state.run.stopping
        assert [stage(story.state), stopping and stopping.step] == wanted


def test_an_impossible_case_raises_and_is_not_taken_for_a_late_report():
    story = Story().start()
    with pytest.raises(AssertionError, match="unreachable"):
        story.send(v.Report(1))
    with pytest.raises(AssertionError, match="not being stopped"):
        evolve(story.state, v.StopTimedOut(1))
    with pytest.raises(AssertionError, match="has no run"):
        evolve(v.Process(), v.ProcessReady(1))


def test_up_runs_a_finished_process_again_only_for_a_reason():
    def finished():
        story = Story(restart="never").start()
        story.end(0)
        return story

    assert finished().up() == []
    assert v.StartRequested("changed") in finished().up(spec="other")
    assert v.StartRequested("reboot") in finished().up(realm="next boot")
    story = finished()
    story.policy = v.Policy(restart="always")
    assert v.StartRequested("changed") in story.up()


def test_a_process_that_never_got_ready_was_never_stable():
    story = Story(ready=v.Probe("tcp", "", 1, 1), backoff=v.Backoff(attempts=2))
    for wanted in ("backoff", "failed"):
        story.start().now += 60
        story.send(v.NoteUnhealthy(story.state.generation, "not_ready", "refused"))
        story.end(0)
        assert phase(story.state) == wanted
        story.send(v.EndBackoff(story.state.generation))


def test_a_probe_that_failed_because_of_a_clean_exit_restarts_nothing():
    story = Story(restart="on-failure", live=v.Probe("tcp", "", 1, 1)).start()
    story.now = 10
    story.send(v.NoteUnhealthy(1, "not_live", "refused"))
    story.send(v.NoteExited(1, 0, at=9))
    story.send(v.NoteCleared(1))
    assert (phase(story.state), story.state.fault) == ("exited", None)


def test_a_hook_that_has_begun_is_waited_for_and_the_later_ones_are_dropped_at_an_exit():
    story = Story(hooks=(v.Hook("quiet", "", 1), v.Hook("drain", "", 1))).start()
    story.send(v.Stop())
    story.send(v.NoteExited(1, 0, at=0))
    assert story.owed == [v.RunHook]
    story.send(v.NoteHookEnded(1, "quiet", None))
    assert story.owed == [v.Clear, v.SignalTop]


@pytest.mark.parametrize("signal", ["SIGTERM", "SIGKILL"])
def test_a_child_that_does_not_heed_its_stop_hook_gets_sigkill_and_no_other_signal(signal):
    story = Story(hooks=(v.Hook("stop", "", 5),), stop_signal=signal, stop_timeout=5).start()
    story.send(v.Stop())
    story.send(v.NoteHookEnded(1, "stop", None))
    assert pending(story.state)[1:] == [Timer(5, v.Escalate(1))]
    story.send(v.Escalate(1))
    assert pending(story.state)[1].signal == "SIGKILL"


def test_a_child_that_exits_has_no_requests_left_to_wait_for():
    story = Story(role="proxied").start()
    story.send(v.Stop())
    story.send(v.NoteDependentsGone(1, requests_left=True))
    assert story.owed == [v.Watch, v.AwaitRequests]
    story.send(v.NoteExited(1, 0, at=0))
    assert story.owed == [v.Clear, v.SignalTop]


def test_an_unlimited_stop_has_no_timer():
    story = Story(stop_timeout=None).start()
    story.send(v.Stop())
    story.send(v.NoteSignalled(1, "SIGTERM", 1))
    assert story.owed == [v.Watch, v.SignalOrphans]


def test_signals_are_passed_in_order_and_their_queue_is_bounded():
    story = Story().start()
    for number in range(64):
        story.send(v.Signal("SIGHUP" if number else "SIGUSR1"))
    with pytest.raises(Refused, match="earlier signals"):
        story.send(v.Signal("SIGHUP"))
    assert story.send(v.NoteSignalPassed(1, 0)) == [v.SignalPassed(1, "SIGUSR1")]
    assert story.send(v.NoteSignalPassed(1, 0)) == []


def test_a_removed_process_cannot_be_started():
    story = Story().start()
    story.send(v.Stop("removed"))
    with pytest.raises(Refused, match="no process named 'web'"):
        story.send(v.Start())


def answers(effect, number):
    """All that the world may say to an effect."""
    match effect:
        case Timer(_, command):
            return [command]
        case v.Spawn() | v.FindChild():
            error = "no" if isinstance(effect, v.Spawn) else None
            return [v.NoteStarted(number, CHILD, 0, WATCHER), v.NoteNotStarted(number, error)]
        case v.Watch(_, _, watcher):
            return [
                v.NoteExited(number, 0, at=0),
                v.NoteExited(number, 1, at=0, leftovers=1),
                v.NoteExited(number, other_realm=True),
                v.NoteSeen(number, v.Watcher(watcher.epoch + 1, 40)),
            ]
        case v.SendSignal(_, _, signal) | v.SignalTop(_, _, signal):
            return [v.NoteSignalled(number, signal, 1)]
        case v.Clear():
            return [v.NoteCleared(number)]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(["always", "on-failure", "never"]), st.randoms(use_true_random=False))
def test_in_any_order_of_commands_and_answers_no_run_overlaps_and_down_converges(rule, chance):
    story = Story(restart=rule, backoff=v.Backoff(attempts=3))
    commands = [v.Start(), v.Restart(), *map(v.Stop, ("stop", "down", "removed"))]
    commands += [v.Declare(spec, story.policy, "boot") for spec in ("spec", "other")]
    late, running = [], True
    for _ in range(40):
        owed = [each for each in pending(story.state) if not isinstance(each, v.SignalOrphans)]
        if owed and chance.random() < 0.6:
            effect = chance.choice(owed)
            late.append(chance.choice(answers(effect, story.state.generation)))
            events = story.send(late[-1])
            assert effect not in pending(story.state), "the engine would count a failed attempt"
        else:
            try:
                events = story.send(chance.choice(commands + late[-3:]))
            except Refused:
                assert story.state.spec is None
                continue
        for event in events:
            if isinstance(event, (v.SpawnBegun, v.GenerationEnded)):
                assert running == isinstance(event, v.GenerationEnded)
                running = not running
    story.send(v.Stop("down"))
    for _ in range(4):
        for effect in pending(story.state)[:1]:
            story.send(answers(effect, story.state.generation)[0])
    assert (phase(story.state), story.owed) == ("stopped", [])


def test_an_unhealthy_process_is_replaced_without_waiting_for_its_dependents():
    story = Story(has_dependents=True).start()
    story.send(v.NoteUnhealthy(1, "not_live", "exit code 1"))
    assert story.owed == [v.Watch, v.SignalTop]


def test_the_signal_goes_down_the_tree_until_sigkill_goes_to_all():
    story = Story().start()
    story.send(v.Stop())
    story.send(v.NoteSignalled(1, "SIGTERM", 1))
    story.send(v.NoteExited(1, 0, at=0, leftovers=1))
    assert story.owed == [v.Clear, v.SignalOrphans, Timer]
    story.send(v.Escalate(1))
    assert story.owed == [v.Clear, v.SendSignal]


def test_a_stop_that_was_stored_without_an_order_has_signalled_all_and_signals_none_again():
    story = Story().start()
    stored = [v.StopBegun(1, "SIGTERM", 10, 0), v.SignalSent(1, "SIGTERM", 3, 0)]
    story.state = reduce(evolve, stored, story.state)
    assert story.owed == [v.Watch, Timer]


@pytest.mark.parametrize(("code", "after", "reason"), [(1, 1, "oom"), (1, 60, None), (0, 1, None)])
def test_only_a_bad_exit_soon_after_an_oom_kill_is_put_down_to_it(code, after, reason):
    story = Story().start()
    assert story.send(v.NoteOomKills(1, 1, "short")) == [v.OutOfMemory(1, 1, 0, "short")]
    assert story.send(v.NoteOomKills(1, 1, "short")) == []
    story.end(code, after)
    assert getattr(story.state.last_exit.cause, "reason", None) == reason


def test_oom_kills_are_remembered_for_one_automatic_restart():
    story = Story().start()
    story.send(v.NoteOomKills(1, 1, "short"))
    remembered = []
    for generation in (1, 2):
        story.end(after=60)
        story.send(v.EndBackoff(generation))
        remembered.append(story.start().state.oom_kills is not None)
    assert remembered == [True, False]
