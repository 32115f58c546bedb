import itertools
import shutil

import pytest
import trio
import trio.testing

import durafold
from durafold import AttemptFailed, Effect, Handler, Machine, Retry, Send, open_engine
from durafold.testing.disk import Drive
from tests.support.hosts import EPOCH, simulated
from tests.support.machines import (
    Arm,
    Drop,
    Finish,
    Shrug,
    Task,
    Want,
    Work,
    alarm,
    decide_task,
    evolve_task,
    is_done,
    journal,
    task,
    write,
)

settled = trio.testing.wait_all_tasks_blocked


class Worker:
    """A handler that takes its outcomes from a list, and then succeeds."""

    def __init__(self, *outcomes):
        self.outcomes = list(outcomes)
        self.attempts, self.times = [], []

    async def __call__(self, effect: Work, attempt):
        self.attempts.append(attempt)
        self.times.append(trio.current_time())
        outcome = self.outcomes.pop(0) if self.outcomes else Finish(effect.name)
        if outcome == "hang":
            await trio.sleep_forever()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    @property
    def keys(self):
        return [attempt.idempotency_key for attempt in self.attempts]

    @property
    def gaps(self):
        return [round(later - earlier, 3) for earlier, later in itertools.pairwise(self.times)]


async def history(engine):
    records = engine.subscribe()
    return [await anext(records) for _ in range(engine._view.fold.seq)]


async def finish(engine, key="k"):
    await engine.send(task, key, Want())
    return await engine.wait(task, key, is_done, timeout=3600)


async def test_an_effect_runs_once_and_its_result_names_it_as_the_cause():
    async with simulated(Drive(), [task], [worker := Worker()]) as engine:
        await finish(engine)
        (attempt,) = worker.attempts
        assert (attempt.machine, attempt.key, attempt.number) == ("task", "k", 1)
        assert not attempt.uncertain and "uncertain=False" in repr(attempt)
        assert (await history(engine))[-1].cause == f"effect:{attempt.idempotency_key}"
        assert engine.pending_effects() == []


async def test_retries_keep_the_key_and_back_off_up_to_a_cap(autojump_clock):
    worker = Worker(*[OSError()] * 5)
    handler = Handler(worker, retry=Retry(delay=1, factor=3, max_delay=20, jitter=0))
    async with simulated(Drive(), [task], [handler]) as engine:
        await finish(engine)
    assert worker.gaps == [1, 3, 9, 20, 20] and len(set(worker.keys)) == 1
    assert [(it.number, it.uncertain) for it in worker.attempts[:2]] == [(1, False), (2, True)]


async def test_jitter_spreads_the_retries(autojump_clock):
    worker = Worker(*[OSError()] * 20)
    handler = Handler(worker, retry=Retry(delay=1, factor=1, jitter=0.5))
    async with simulated(Drive(), [task], [handler]) as engine:
        await finish(engine)
    assert len(set(worker.gaps)) > 10 and 0.5 <= min(worker.gaps) <= max(worker.gaps) <= 1


@pytest.mark.parametrize(
    ("outcome", "stored"),
    [
        (ValueError("a secret in a message"), "ValueError at test_effects.py:"),
        (ConnectionRefusedError(111, "a secret"), "ConnectionRefusedError (Connection refused)"),
        (ExceptionGroup("a secret", [KeyError("a secret")]), "KeyError"),
        (AttemptFailed("the quota is spent"), "the quota is spent"),
        (None, "its result (None) left the effect pending"),
        (Shrug(), "its result (Shrug) left the effect pending"),
        (Finish("refused"), "Refused (bad_result)"),
        ("hang", "timed out after 7 s"),
    ],
)
async def test_a_failed_attempt_is_logged_without_secrets_and_retried(
    autojump_clock, outcome, stored
):
    drive, worker = Drive(), Worker(outcome)
    async with simulated(drive, [task], [Handler(worker, timeout=7)]) as engine:
        await finish(engine)
        _, failure, _ = await history(engine)
    assert failure.type == "durafold.EffectFailed" and failure.event.error.startswith(stored)
    assert len(worker.attempts) == 2 and worker.attempts[0].cancelled == (outcome == "hang")
    assert not any(b"secret" in file.data for _, file in drive.files())


async def test_a_handler_can_ask_for_a_longer_wait_which_outlasts_a_restart(autojump_clock):
    drive, worker = Drive(), Worker(AttemptFailed("busy", retry_after=30))
    async with simulated(drive, [task], [worker]) as engine:
        await engine.send(task, "k", Want())
        await trio.sleep(10)
    async with simulated(drive, [task], [worker]) as engine:
        await engine.wait(task, "k", is_done)
    assert worker.gaps == [30] and worker.attempts[1].number == 2


async def test_an_effect_is_parked_when_its_retries_run_out_until_retry(autojump_clock):
    drive, worker = Drive(), Worker(*[AttemptFailed("down")] * 4)
    handler = Handler(worker, retry=Retry(attempts=3))
    async with simulated(drive, [task], [handler]) as engine:
        await engine.send(task, "k", Want())
        with pytest.raises(durafold.WaitTimeout, match=r"Work is parked after 3 failure.*down"):
            await engine.wait(task, "k", is_done, timeout=10)
    async with simulated(drive, [task], [handler]) as engine:
        await trio.sleep(10)
        (parked,) = engine.pending_effects()
        assert (parked.parked, parked.data, len(worker.attempts)) == (True, {"name": "it"}, 3)
        assert await engine.retry(task, "other") == []
        assert await engine.retry(task, "k") == [parked]
        await engine.wait(task, "k", is_done, timeout=10)
    assert [it.number for it in worker.attempts] == [1, 2, 3, 4, 5] and len(set(worker.keys)) == 1


async def test_a_handler_can_park_at_once_and_retry_cuts_a_backoff_short(autojump_clock):
    worker = Worker(AttemptFailed("hopeless", park=True), AttemptFailed("busy", retry_after=999))
    async with simulated(Drive(), [task], [worker]) as engine:
        await engine.send(task, "k", Want())
        for parked in (True, False):
            await trio.sleep(5)
            assert [it.parked for it in await engine.retry()] == [parked]
        await engine.wait(task, "k", is_done)
    assert worker.gaps == [5, 5]


@pytest.mark.parametrize("between", ["restart", "saving", "compaction"])
async def test_the_key_is_kept_and_the_next_run_is_uncertain(between):
    drive, worker = Drive(), Worker("hang")
    async with simulated(drive, [task], [worker]) as engine:
        await engine.send(task, "k", Want())
        await settled()
        if between != "restart":
            await (engine.compact() if between == "compaction" else engine._runtime.upkeep.save())
    async with simulated(drive, [task], [worker]) as engine:
        await engine.wait(task, "k", is_done)
    assert [it.uncertain for it in worker.attempts] == [False, True] and len(set(worker.keys)) == 1


async def test_no_more_attempts_run_at_once_than_the_limit(autojump_clock):
    running, most = set(), []

    async def work(effect: Work, attempt):
        running.add(attempt.key)
        most.append(len(running))
        await trio.sleep(1)
        running.remove(attempt.key)
        return Finish()

    async with simulated(Drive(), [task], [Handler(work, concurrency=3)]) as engine:
        await engine.send_all([Send(task, str(key), Want()) for key in range(13)])
        await engine.send(task, "12", Drop())  # While it is queued.
        await trio.sleep(4.5)
        assert (max(most), len(most), engine.pending_effects()) == (3, 12, [])


async def test_a_slow_effect_delays_neither_another_instance_nor_its_own(autojump_clock):
    async with simulated(Drive(), [task], [Worker("hang")]) as engine:
        await engine.send(task, "k", Want("slow"))
        await settled()
        await finish(engine, "other")
        await engine.send(task, "k", Want("quick"))
        await engine.wait(task, "k", lambda state: state.done == ("quick",))
        assert trio.current_time() == 0


async def test_an_effect_that_leaves_pending_is_cancelled_and_re_entry_waits_with_a_new_key(
    autojump_clock,
):
    steps = []

    async def work(effect: Work, attempt):
        steps.append(attempt.idempotency_key)
        if len(steps) == 1:
            try:
                await trio.sleep_forever()
            finally:
                with trio.CancelScope(shield=True):
                    await trio.sleep(5)
                steps.append("ended")
        return Finish()

    async with simulated(Drive(), [task], [work]) as engine:
        await engine.send(task, "k", Want())
        await settled()
        await engine.send_all([Send(task, "k", Drop()), Send(task, "k", Want())])
        await engine.wait(task, "k", is_done)
    assert steps[1] == "ended" and len(set(steps)) == len(steps) == 3


async def test_a_result_whose_key_is_no_longer_pending_is_dropped(autojump_clock):
    drive = Drive()

    async def work(effect: Work, attempt):
        await other.send(task, "k", Drop())  # This engine learns of it only as it commits.
        return Finish()

    async with simulated(drive, [task]) as other, simulated(drive, [task], [work]) as engine:
        await engine.send(task, "k", Want())
        await trio.sleep(1)
        assert [it.type for it in await history(engine)] == ["Wanted", "Dropped"]


async def test_a_handler_may_use_the_engine_and_answer_to_several_instances_atomically():
    async def work(effect: Work, attempt, engine):
        await engine.send(journal, "k", write("begun"))
        return [Send(task, attempt.key, Finish()), Send(journal, "k", write("finished"))]

    async with simulated(Drive(), [task, journal], [work]) as engine:
        await finish(engine)
        assert engine.state(journal, "k").lines == ("begun", "finished")


async def test_a_result_waits_out_a_full_disk_and_the_work_is_not_done_again(autojump_clock):
    drive, runs = Drive(), []

    async def work(effect: Work, attempt):
        runs.append(attempt)
        drive.capacity = 0
        return (
            Finish("it") if runs[1:] else [Send(task, "k", Finish(n)) for n in ("it", "x" * 99999)]
        )

    async with simulated(drive, [task], [work]) as engine:
        await engine.send(task, "k", Want())
        await trio.sleep(20)
        assert engine.state(task, "k").done == ()
        drive.capacity = None
        await engine.wait(task, "k", is_done)
    assert len(runs) == 1


async def test_a_process_without_handlers_leaves_the_effect_to_one_that_has_them(autojump_clock):
    drive, worker = Drive(), Worker()
    async with simulated(drive, [task]) as sender:
        await sender.send(task, "k", Want())
        async with simulated(drive, [task], [worker]):
            await sender.wait(task, "k", is_done, timeout=1)
            await finish(sender, "later")
    assert [it.uncertain for it in worker.attempts] == [True, True]


async def test_one_process_at_a_time_runs_an_effect_and_another_takes_over(autojump_clock):
    drive, first, second = Drive(), Worker("hang"), Worker()
    async with simulated(drive, [task], [second]) as survivor:
        async with simulated(drive, [task], [first]) as engine:
            await engine.send(task, "k", Want())
            await trio.sleep(5)
            assert (len(first.attempts), second.attempts) == (1, [])
        await survivor.wait(task, "k", is_done, timeout=1)
    assert first.keys == second.keys and second.attempts[0].uncertain


async def test_an_idle_process_lets_go_of_its_claims(autojump_clock):
    drive, first, second = Drive(), Worker(), Worker()
    async with (
        simulated(drive, [task], [first]) as one,
        simulated(drive, [task], [second]) as other,
    ):
        await finish(one)
        await trio.sleep(1)
        await finish(other)
    assert [it.uncertain for it in (*first.attempts, *second.attempts)] == [False, False]
    assert len(second.attempts) == 1


async def test_a_process_whose_claim_file_is_deleted_stops_and_claims_anew(tmp_path):
    async with open_engine(tmp_path, [task], handlers=[worker := Worker("hang")]) as engine:
        await engine.send(task, "k", Want())
        while not worker.attempts:
            await trio.sleep(0.001)
        (tmp_path / "locks").rename(tmp_path / "old")
        shutil.rmtree(tmp_path / "old")
        await engine.wait(task, "k", is_done, timeout=30)
    assert worker.attempts[0].cancelled and len(set(worker.keys)) == 1


class Other(Effect):
    pass


def two_kinds(state) -> list[Work | Other]:
    return []


@pytest.mark.parametrize(
    ("words", "machines", "handlers"),
    [
        ("both serve Work", [task], [Worker(), Worker()]),
        ("not in the annotation of any", [journal], [Worker()]),
        (
            "no handler for Other",
            [Machine("m", Task, decide_task, evolve_task, two_kinds)],
            [Worker()],
        ),
    ],
)
def test_handlers_that_do_not_fit_the_machines_are_refused(words, machines, handlers):
    with pytest.raises(durafold.DefinitionError, match=words):
        simulated(Drive(), machines, handlers)


async def test_a_timer_fires_once_at_its_time_across_restarts(autojump_clock):
    drive = Drive()
    async with simulated(drive, [alarm]) as engine:
        await engine.send(alarm, "k", Arm(10))
        await trio.sleep(4)
    for _ in range(2):
        async with simulated(drive, [alarm]) as engine, simulated(drive, [alarm]):
            await trio.sleep(20)
            assert engine.state(alarm, "k").rang_at == pytest.approx([EPOCH + 10], abs=1e-3)


async def test_a_timer_that_came_due_while_nothing_ran_fires_at_the_next_start(autojump_clock):
    async with simulated(drive := Drive(), [alarm]) as engine:
        await engine.send(alarm, "k", Arm(10))
    await trio.sleep(100)
    async with simulated(drive, [alarm]) as engine:
        assert (await engine.wait(alarm, "k", lambda s: s.rang_at)).rang_at == (EPOCH + 100,)


async def test_timers_that_were_moved_or_cancelled_do_not_fire_or_pile_up(autojump_clock):
    async with simulated(Drive(), [alarm]) as engine:
        await engine.send(alarm, "cancelled", Arm(1))
        await engine.send(alarm, "cancelled", Arm(None))
        for seconds in range(60, 10, -1):
            await engine.send_all([Send(alarm, str(key), Arm(seconds)) for key in range(40)])
        assert len(engine._runtime.effects._board.delays._heap) < 1200
        await trio.sleep(70)
        assert {len(state.rang_at) for key, state in engine.states(alarm).items()} == {0, 1}
        assert engine.state(alarm, "cancelled").rang_at == ()
