"""A request's trace goes through its commit into all the work that follows from it."""

import pathlib
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

from durafold import (
    Attempt,
    AttemptFailed,
    Handler,
    Reaction,
    Reader,
    Refused,
    Retry,
    Send,
    UsageError,
)
from durafold.blocking import declare_engine, open_engine
from durafold.flows import Run, flow, step
from durafold.schedules import Cron, Declare, Schedule
from durafold.telemetry import begins_trace
from tests.runtime.telemetry.jobs import Begin, Finish, Work, is_done, job, work
from tests.support.invoking import invoke
from tests.support.programs import REPOSITORY, eventually

SEND, WORK = "send job Begin", "attempt job Work"
SECRET = "hunter2"


def trace_of(span):
    return span.get_span_context().trace_id


def run_to_the_end(location, handler=work, begin=None):
    with open_engine(location, [job], handlers=[handler]) as engine:
        if begin:
            engine.send(job, "a", begin)
        engine.wait(job, "a", is_done, timeout=60)


def begin_without_handlers(sdk, location, begin):
    with open_engine(location, [job]) as engine, sdk.span("request") as request:
        engine.send(job, "a", begin)
    return trace_of(request)


def stored(folder):
    return b"".join(it.read_bytes() for it in pathlib.Path(folder).rglob("*") if it.is_file())


def test_a_trace_goes_through_a_timer_a_retry_and_a_result(sdk, front, location):
    def call(effect: Work, attempt: Attempt):
        with sdk.span("call"):
            pass
        if (effect.round, attempt.number) == (2, 1):
            raise ConnectionError
        return Finish()

    async def call_async(effect: Work, attempt: Attempt):
        return call(effect, attempt)

    handler = Handler(call if front.name == "blocking" else call_async, retry=Retry(delay=0))

    async def scenario():
        with sdk.span("start-up"):
            async with front.open(location, [job], handlers=[handler]) as engine:
                with sdk.span("request"):
                    await front.call(engine.send(job, "a", Begin(2, alarm=1.0)))
                await front.until(lambda: len(sdk.spans(WORK)) == 3)

    front.run(scenario)
    timer = ["start-up", "request", SEND, "attempt job Timer"]
    assert [sdk.lineage(it) for it in sdk.spans("call")] == [
        [*timer, WORK, "call"],
        [*timer, WORK, "call"],
        [*timer, WORK, WORK, "call"],
    ]
    failed, second, _ = sdk.spans(WORK)
    assert not failed.status.is_ok and second.status.is_ok
    assert dict(failed.attributes) == {
        "durafold.machine": "job",
        "durafold.key": "a",
        "durafold.effect": "Work",
        "durafold.attempt": 1,
        "durafold.idempotency_key": second.attributes["durafold.idempotency_key"],
        "durafold.outcome": "failed",
        "error.type": "ConnectionError",
    }


def test_commands_that_share_a_batch_keep_their_own_traces(sdk, front, tmp_path):
    async def scenario():
        async with front.open(tmp_path, [job], handlers=[work]) as engine:
            with sdk.span("all"):
                await front.call(engine.send_all([Send(job, it, Begin()) for it in "ab"]))
            with sdk.span("read"):
                await front.call(engine.read_and_send(job, "c", lambda reader: Begin()))
            await front.call(engine.send_all([]))
            await front.until(lambda: len(sdk.spans(WORK)) == 3)

    front.run(scenario)
    assert {it.attributes["durafold.key"]: sdk.lineage(it) for it in sdk.spans(WORK)} == {
        "a": ["all", SEND, WORK],
        "b": ["all", SEND, WORK],
        "c": ["read", "send job", WORK],
    }


@step
def double(attempt: Attempt, number: int) -> int:
    return 2 * number


@flow
async def child(run: Run, number: int) -> int:
    return await double(number)


@flow
async def parent(run: Run) -> int:
    await run.sleep(0.001)
    return await double(await child(1))


@flow
async def rounds(run: Run, left: int) -> None:
    await double(left)
    await double(left)
    if left:
        run.restart(rounds.start(left - 1))


def test_a_trace_goes_into_a_child_flow_and_comes_back(sdk, location):
    with open_engine(location, [parent, child], handlers=[double]) as engine:
        with sdk.span("request"):
            engine.send(parent, "p", parent.start())
        assert engine.wait(parent, "p", lambda it: it.done, timeout=60).result == 4
    assert sdk.lineage(*sdk.spans("attempt parent double")) == [
        "request",
        "send parent flow.Start",
        "attempt parent Timer",
        "attempt parent durafold.Tell",
        "attempt child double",
        "attempt child durafold.Tell",
        "attempt parent double",
    ]


def test_a_flow_that_restarts_begins_a_linked_trace(sdk, tmp_path):
    with open_engine(tmp_path, [rounds], handlers=[double]) as engine:
        engine.send(rounds, "r", rounds.start(1))
        engine.wait(rounds, "r", lambda it: it.done, timeout=60)
    first, second, third, fourth = sdk.spans("attempt")
    assert trace_of(first) == trace_of(second) != trace_of(third) == trace_of(fourth)
    assert third.parent is None and third.links[0].context.span_id == second.context.span_id


def test_each_slot_of_a_schedule_has_its_own_trace(sdk, tmp_path, monkeypatch):
    jobs = Schedule("jobs", lambda slot: Send(job, slot.key, Begin()))
    real = time.time_ns
    with open_engine(tmp_path, [jobs]) as engine:
        engine.send(jobs, "daily", Declare(Cron("0 0 * * *", "UTC"), missed="all"))
    monkeypatch.setattr(time, "time_ns", lambda: real() + 3 * 86400 * 10**9)
    with open_engine(tmp_path, [jobs, job], handlers=[work]):
        eventually(lambda: len(sdk.spans(WORK)) >= 3)
    assert {tuple(sdk.lineage(it)) for it in sdk.spans(WORK)} == {
        ("attempt jobs durafold.Tell", WORK)
    }
    assert len({trace_of(it) for it in sdk.spans(WORK)}) == len(sdk.spans(WORK))


def test_only_an_event_can_begin_a_trace():
    with pytest.raises(UsageError, match="Event class"):
        begins_trace(Begin)


@pytest.mark.parametrize("by_sending", [False, True])
def test_an_endless_chain_is_cut_into_linked_traces(sdk, tmp_path, by_sending):
    def send(effect: Work, attempt: Attempt, engine):
        engine.send(job, attempt.key, Finish())

    with open_engine(tmp_path, [job], handlers=[send if by_sending else work]) as engine:
        engine.send(job, "a", Begin(103))
        eventually(lambda: len(sdk.spans(WORK)) >= 103)
    spans = sdk.spans(WORK)
    assert [trace_of(it) for it in spans] == [trace_of(spans[0])] * 100 + [trace_of(spans[-1])] * 3
    assert spans[100].parent is None and spans[100].links[0].context.trace_id == trace_of(spans[0])


def test_endless_retries_leave_the_trace(sdk, tmp_path):
    def fail(effect: Work, attempt: Attempt):
        if attempt.number <= 100:
            raise AttemptFailed("not yet")
        return Finish()

    run_to_the_end(tmp_path, Handler(fail, retry=Retry(delay=0), independent=True), Begin())
    assert [len(sdk.lineage(it)) for it in sdk.spans(WORK)] == [2] * 100 + [1]


def test_a_request_that_is_not_sampled_has_no_spans_later(idle_sdk, tmp_path):
    from opentelemetry import trace

    sdk = idle_sdk.start()
    unsampled = trace.NonRecordingSpan(trace.SpanContext(1, 2, is_remote=True))
    with open_engine(tmp_path, [job]) as engine, trace.use_span(unsampled):
        engine.send(job, "a", Begin(2))
    run_to_the_end(tmp_path)
    assert sdk.spans() == []
    assert sdk.points("durafold.attempt.duration", "outcome")["succeeded",].count == 2


def test_a_reaction_has_a_span_only_when_it_acts(sdk, tmp_path):
    has_looked = threading.Event()

    def react(effect: Work, reader: Reader):
        has_looked.set()
        if effect.round == 1:
            raise AttemptFailed("no", park=True)
        return Finish() if reader.state(job, "b").note else None

    with open_engine(tmp_path, [job], handlers=[Reaction(react)]) as engine:
        engine.send(job, "a", Begin(2))
        assert has_looked.wait(60)
        engine.send(job, "b", Begin(0, "go"))
        eventually(lambda: len(sdk.spans(WORK)) >= 2)
    assert [(sdk.lineage(it), it.status.is_ok) for it in sdk.spans(WORK)] == [
        ([SEND, WORK], True),
        ([SEND, WORK, WORK], False),
    ]


def test_the_work_that_follows_from_giving_up_is_in_the_trace(sdk, tmp_path):
    def fail_once(effect: Work, attempt: Attempt):
        if effect.round == 2:
            raise AttemptFailed("no", park=True)
        return Finish()

    run_to_the_end(tmp_path, Handler(fail_once, on_give_up=lambda *_: Finish()), Begin(2))
    assert sdk.lineage(sdk.spans(WORK)[-1]) == [SEND, WORK, WORK]


def test_a_trace_survives_compaction_and_the_loss_of_the_table(sdk, location):
    request = begin_without_handlers(sdk, location, Begin())
    with open_engine(location, [job]) as engine:
        assert engine.compact() > 1
    if location.startswith("postgresql"):
        with open_engine(location, [job]) as engine:
            engine._ledger.store.database.discard()
    else:
        shutil.rmtree(pathlib.Path(location, "table"), ignore_errors=True)
    run_to_the_end(location)
    assert [trace_of(it) for it in sdk.spans(WORK)] == [request]


def test_a_trace_survives_export_and_import(sdk, location, tmp_path):
    request = begin_without_handlers(sdk, location, Begin())
    invoke("verify", "--data-dir", location, "--app", "tests.runtime.telemetry.jobs:job")
    invoke("export", "--data-dir", location, tmp_path / "export")
    invoke("import", "--data-dir", tmp_path / "copy", tmp_path / "export")
    run_to_the_end(tmp_path / "copy")
    assert [trace_of(it) for it in sdk.spans(WORK)] == [request]


def test_a_declared_engine_keeps_its_callers_traces_apart(sdk, tmp_path):
    engine = declare_engine(tmp_path, [job], handlers=[work])
    try:
        for key in "ab":
            with sdk.span(key):
                engine.send(job, key, Begin())
            engine.wait(job, key, is_done, timeout=60)
    finally:
        engine.close()
    assert [sdk.lineage(it) for it in sdk.spans(WORK)] == [[it, SEND, WORK] for it in "ab"]


@pytest.mark.thorough
def test_a_trace_survives_a_killed_process(sdk, location):
    location += "&lease=1" * location.startswith("postgresql")
    command = [sys.executable, "-m", "tests.runtime.telemetry.jobs", location]
    killed = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, timeout=100)
    assert killed.returncode == -signal.SIGKILL
    run_to_the_end(location)
    assert [trace_of(it) for it in sdk.spans(WORK)] == [int(killed.stdout)]


@pytest.mark.parametrize("how", ["not imported", "disabled", "only metrics"])
def test_a_process_that_does_not_trace_hands_the_trace_on(sdk, tmp_path, monkeypatch, how):
    def first_round(effect: Work, attempt: Attempt):
        if effect.round == 1:
            raise AttemptFailed("later", park=True)
        return Finish()

    request = begin_without_handlers(sdk, tmp_path, Begin(2))
    with monkeypatch.context() as patch:
        if how == "disabled":
            patch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "redis, durafold")
        elif how == "only metrics":
            patch.setattr("opentelemetry.trace._TRACER_PROVIDER", None)
        else:
            patch.delitem(sys.modules, "opentelemetry.trace")
            patch.delitem(sys.modules, "opentelemetry.metrics")
        with open_engine(tmp_path, [job], handlers=[first_round]) as engine:
            engine.wait(job, "a", lambda _: engine.pending_effects()[0].parked, timeout=60)
    assert sdk.spans(WORK) == []
    with open_engine(tmp_path, [job], handlers=[work]) as engine:
        engine.retry()
        engine.wait(job, "a", is_done, timeout=60)
    assert [trace_of(it) for it in sdk.spans(WORK)] == [request]


def test_nothing_is_stored_until_there_is_a_provider(idle_sdk, tmp_path):
    with open_engine(tmp_path, [job], handlers=[work]) as engine:
        engine.send(job, "a", Begin())
        engine.wait(job, "a", is_done, timeout=60)
        assert b"traced" not in (tmp_path / "log/00000001.log").read_bytes()
        sdk = idle_sdk.start()
        engine.send(job, "b", Begin())
        engine.wait(job, "b", is_done, timeout=60)
    assert sdk.lineage(sdk.spans(WORK)[-1]) == [SEND, WORK]


@pytest.mark.parametrize("compacted", [False, True])
def test_erasure_takes_the_trace_out_of_the_log(sdk, tmp_path, compacted):
    request = b"%032x" % begin_without_handlers(sdk, tmp_path, Begin())
    if compacted:
        with open_engine(tmp_path, [job]) as engine:
            engine.compact()
    assert request in stored(tmp_path)
    with open_engine(tmp_path, [job]) as engine:
        engine.erase(job, "a", force=True)
    assert request not in stored(tmp_path)


def test_baggage_values_and_error_texts_stay_out(sdk, tmp_path):
    from opentelemetry import baggage, context, trace

    def leak(effect: Work, attempt: Attempt):
        if attempt.number == 1:
            raise ValueError(SECRET)
        return Finish()

    def refuse(reader):
        raise Refused("no", SECRET)

    state = trace.TraceState([("vendor", SECRET)])
    remote = trace.NonRecordingSpan(trace.SpanContext(1, 2, True, trace.TraceFlags(1), state))
    token = context.attach(baggage.set_baggage("user", SECRET, trace.set_span_in_context(remote)))
    try:
        run_to_the_end(tmp_path, Handler(leak, retry=Retry(delay=0)), Begin(note="private"))
    finally:
        context.detach(token)
    with open_engine(tmp_path, [job]) as engine:
        with pytest.raises(Refused):
            engine.read_and_send(job, "a", refuse)
        with pytest.raises(Exception, match="version"):
            engine.send(job, "a", Begin(), expected_version=0)
    refused, conflict = sdk.spans("send")[1:]
    assert refused.status.is_ok and refused.attributes["durafold.outcome"] == "refused"
    assert conflict.attributes["error.type"] == "VersionConflict"
    said = repr([(dict(it.attributes), it.events, it.status.description) for it in sdk.spans()])
    said += sdk.reader.get_metrics_data().to_json()
    assert SECRET not in said and "private" not in said and SECRET.encode() not in stored(tmp_path)


@pytest.mark.parametrize("method", ["Tracer.start_span", "Span.end"])
def test_a_faulty_sdk_fails_no_commit(sdk, tmp_path, caplog, monkeypatch, method):
    monkeypatch.setattr(f"opentelemetry.sdk.trace.{method}", lambda *_, **__: 1 / 0)
    run_to_the_end(tmp_path, begin=Begin(2))
    assert caplog.text.count("OpenTelemetry has raised") == 1
